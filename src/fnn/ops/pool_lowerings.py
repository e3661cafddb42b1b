"""Ways to reduce each window of `(batch, *size, channels)`. Accelerators use the plain ones."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnn.ops.backward import stored
from fnn.ops.windows import Windows, interleave


def max_plain(x: jax.Array, windows: Windows) -> jax.Array:
    return _reduce(x, _lowest(x), lax.max, windows)


def sum_plain(x: jax.Array, windows: Windows) -> jax.Array:
    return _reduce(x, x.dtype.type(0), lax.add, windows)


def sum_tiled(x: jax.Array, windows: Windows) -> jax.Array:
    """Windows that lie edge to edge are axes of a reshaped input."""
    return _tiles(x, windows).sum(_cell_axes(windows))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def max_shifted(x: jax.Array, windows: Windows) -> jax.Array:
    """An elementwise maximum, whose derivative avoids XLA's slow select-and-scatter."""
    return functools.reduce(jnp.maximum, windows.shifts(windows.pad(x, _lowest(x))))


@max_shifted.defjvp
def _max_shifted_jvp(
    windows: Windows, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    top = max_shifted(x, windows)
    first = jnp.zeros(top.shape, jnp.int32)
    for cell, shift in reversed(list(enumerate(windows.shifts(windows.pad(x, _lowest(x)))))):
        first = jnp.where(shift == top, cell, first)
    # Or XLA finds the first maximum again for each cell, in the backward pass.
    top, first = lax.optimization_barrier((top, first))

    if windows.stride != windows.window:
        shifts = enumerate(windows.shifts(windows.pad(dx)))
        return top, functools.reduce(operator.add, (jnp.where(first == i, s, 0) for i, s in shifts))
    # A row of a window counts as more channels, which gives the innermost loop whole vectors.
    (*outer, row), axes = windows.window, _cell_axes(windows)[:-1]
    starts = np.arange(0, windows.cells, row).reshape(*(n for k in outer for n in (k, 1)), 1)
    first = stored(jnp.concatenate([first - i for i in range(row)], -1))
    tiles = stored(lax.collapse(_tiles(dx, windows), -2))
    chosen = jnp.where(jnp.expand_dims(first, axes) == starts, tiles, 0).sum(axes)
    return top, functools.reduce(operator.add, jnp.split(stored(chosen), row, -1))


def _tiles(x: jax.Array, windows: Windows) -> jax.Array:
    split = interleave(windows.output, windows.window)
    return windows.pad(x).reshape(x.shape[0], *split, x.shape[-1])


def _cell_axes(windows: Windows) -> tuple[int, ...]:
    return tuple(range(2, 2 * windows.rank + 1, 2))


def _lowest(x: jax.Array) -> Any:
    return x.dtype.type(-np.inf if jnp.issubdtype(x.dtype, jnp.floating) else np.iinfo(x.dtype).min)


def _reduce(x: jax.Array, start: Any, op: Callable[..., Any], windows: Windows) -> jax.Array:
    padding = ((0, 0), *windows.padding, (0, 0))
    y: jax.Array = lax.reduce_window(
        x, start, op, (1, *windows.window, 1), (1, *windows.stride, 1), padding
    )
    return y
