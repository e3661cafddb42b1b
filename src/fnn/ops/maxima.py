"""The maximum of each window of `(batch, *size, channels)`."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnn.ops.backward import WithBackward
from fnn.ops.operation import Arrays, Gaps, Kernel, Types, stored
from fnn.ops.windows import Windows, is_free

# XLA's form for the CPU is unrolled over the window's cells, so its compile time grows with them.
_MAX_CELLS = 27


@dataclasses.dataclass(frozen=True)
class Maxima(WithBackward):
    windows: Windows

    per_example = (0,)

    def plain(self, *inputs: jax.Array) -> Arrays:
        return [self.windows.reduce(inputs[0], _lowest(inputs[0]), lax.max)]

    def on_cpu(self, *inputs: jax.Array) -> Arrays:
        if self.windows.cells > _MAX_CELLS or is_free(*self.windows.size):
            return self.plain(*inputs)
        return [_shifted(inputs[0], self.windows)]

    def native(self, kernel: Kernel, results: Types, *inputs: jax.Array) -> Arrays:
        return kernel("max_pool", results, inputs, self.windows.settings)

    def backward(self, kernel: Kernel, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Gaps:
        arrays = *inputs, *outputs, *cotangents
        return kernel("max_pool_gradient", inputs, arrays, self.windows.settings)

    def has_kernel(self, *inputs: Any) -> bool:
        return self.windows.rank <= 3 and inputs[0].dtype == jnp.float32


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _shifted(x: jax.Array, windows: Windows) -> jax.Array:
    """An elementwise maximum, whose derivative avoids XLA's slow select-and-scatter."""
    return functools.reduce(jnp.maximum, windows.shifts(windows.pad(x, _lowest(x))))


@_shifted.defjvp
def _shifted_jvp(
    windows: Windows, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    top = _shifted(x, windows)
    first = jnp.zeros(top.shape, jnp.int32)
    for cell, shift in reversed(list(enumerate(windows.shifts(windows.pad(x, _lowest(x)))))):
        first = jnp.where((shift == top) | jnp.isnan(shift), cell, first)
    # Or XLA finds the first maximum again for each cell, in the backward pass.
    top, first = lax.optimization_barrier((top, first))

    if windows.stride != windows.window:
        shifts = enumerate(windows.shifts(windows.pad(dx)))
        return top, functools.reduce(operator.add, (jnp.where(first == i, s, 0) for i, s in shifts))
    # A row of a window counts as more channels, which gives the innermost loop whole vectors.
    (*outer, row), axes = windows.window, windows.cell_axes[:-1]
    starts = np.arange(0, windows.cells, row).reshape(*(n for k in outer for n in (k, 1)), 1)
    first = stored(jnp.concatenate([first - i for i in range(row)], -1))
    tiles = stored(lax.collapse(windows.tiles(dx), -2))
    chosen = jnp.where(jnp.expand_dims(first, axes) == starts, tiles, 0).sum(axes)
    return top, functools.reduce(operator.add, jnp.split(stored(chosen), row, -1))


def _lowest(x: jax.Array) -> Any:
    return x.dtype.type(-np.inf if jnp.issubdtype(x.dtype, jnp.floating) else np.iinfo(x.dtype).min)
