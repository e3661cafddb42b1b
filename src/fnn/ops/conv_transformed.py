"""Two-dimensional convolutions recast as a few large matrix products.

They equal the direct forms up to rounding, but a NaN spreads beyond its windows, and the last two
turn exact zeros and ties into rounding noise.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from fnn.ops import bilinear
from fnn.ops.backward import stored
from fnn.ops.products import at_positions
from fnn.ops.windows import Windows

_LONG = 32  # examples, which then fill two vectors


def banded(x: jax.Array, w: jax.Array, windows: Windows) -> jax.Array:
    """Compute a tile of neighbours in a row at once, with a banded matrix: for few channels."""
    x = windows.pad(x)
    (n, height, _, channels), (rows, columns), out = x.shape, windows.output, w.shape[-1]
    (down, across), (row_gap, column_gap) = windows.stride, windows.dilation
    tile = tile_width(windows)
    reads = across * np.arange(tile)[:, None] + column_gap * np.arange(windows.window[1])
    width = int(reads.max()) + 1
    band = (np.arange(width)[:, None, None] == reads).astype(x.dtype)
    matrix = jnp.einsum("wvj,ijco->iwcvo", band, w).reshape(-1, tile * out)
    pieces = [x[:, :, j : j + width] for j in range(0, columns * across, tile * across)]
    lines = jnp.stack(pieces, 2).reshape(n, height, len(pieces), width * channels)
    starts = range(0, windows.span[0], row_gap)
    stacked = [lax.slice_in_dim(lines, i, i + (rows - 1) * down + 1, down, 1) for i in starts]
    return at_positions(jnp.concatenate(stacked, -1), matrix).reshape(n, rows, columns, out)


def tile_width(windows: Windows) -> int:
    """Wider tiles multiply more zeros, and narrower ones copy more. On LeNet, 8 beat 4 and 12."""
    return max(size for size in range(1, 9) if windows.output[1] % size == 0)


def winograd(x: jax.Array, w: jax.Array, windows: Windows) -> jax.Array:
    """Mix the channels of tiles of 4 by 4 outputs at once: for small kernels."""
    return _separable(x, w, [bilinear.toom_cook(axis) for axis in windows.axes()])


def spectral(x: jax.Array, w: jax.Array, windows: Windows) -> jax.Array:
    """Mix the channels frequency by frequency: for large kernels on small maps."""
    forms = [bilinear.fourier(axis) for axis in windows.axes()]
    # The many small products are fastest with their longer side last.
    long = not jax.export.is_symbolic_dim(x.shape[0]) and x.shape[0] >= max(_LONG, w.shape[-1] + 1)
    return (_batch_last if long and not _is_spread(x) else _separable)(x, w, forms)


def _batch_last(x: jax.Array, w: jax.Array, forms: Sequence[bilinear.Form]) -> jax.Array:
    """`_separable` for forms of one tile, with the batch as the innermost axis."""
    n, (channels, out) = len(x), w.shape[-2:]
    values = _along([form.of_input for form in forms], stored(x.reshape(n, -1).T))
    weights = _along([form.of_kernel for form in forms], stored(w.swapaxes(-1, -2)))
    products = weights.reshape(-1, out, channels) @ values.reshape(-1, channels, n)
    y = stored(_along([form.to_output for form in forms], products).reshape(-1, n))
    return jnp.reshape(stored(y.T), (n, *(len(form.to_output) for form in forms), out))


def _separable(x: jax.Array, w: jax.Array, forms: Sequence[bilinear.Form]) -> jax.Array:
    """Apply a form along each axis. The batch keeps an axis of its own, so it can stay sharded."""
    n, (channels, out) = x.shape[0], w.shape[-2:]
    (terms, tiles), (more_terms, more_tiles) = ((form.terms, form.tiles) for form in forms)
    # Fused with a reshape, a transpose is several times slower.
    pixels = stored(lax.collapse(x, 1, 3).swapaxes(0, 1))
    values = _along([form.of_input for form in forms], pixels)
    weights = _along([form.of_kernel for form in forms], w).reshape(terms, 1, -1)
    weights = jnp.broadcast_to(weights, (terms, tiles, weights.shape[-1]))
    rows = (more_tiles, n) if more_tiles > 1 else (n,)
    products = jnp.einsum(
        "p...c,pco->p...o",
        values.reshape(terms * tiles * more_terms, *rows, channels),
        weights.reshape(-1, channels, out),
    )
    y = _along([form.to_output for form in forms], products)
    size = [len(form.to_output) for form in forms]
    pixels = stored(y.reshape(math.prod(size), n, out))
    return jnp.reshape(pixels.swapaxes(0, 1), (n, *size, out))


def _along(matrices: Sequence[NDArray[Any]], x: jax.Array) -> jax.Array:
    """Multiply each of the two leading axes of `x` by its matrix."""
    first, second = (matrix.astype(x.dtype) for matrix in matrices)
    (rows, height), width = first.shape, second.shape[1]
    rest = x.size // (height * width)
    # The flat product is faster, but it buries the batch axis, which XLA would then gather.
    x = x.reshape((height, width, rest) if _is_spread(x) else (height, width * rest))
    x = jnp.tensordot(first, x, 1).reshape(rows, width, rest)
    return jnp.matmul(jnp.broadcast_to(second, (rows, *second.shape)), x)


def _is_spread(x: jax.Array) -> bool:
    return bool(jax.typeof(x).sharding.mesh.size > 1)
