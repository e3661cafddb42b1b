"""Two-dimensional convolutions recast as a few large matrix products.

They equal the direct forms up to rounding, but a NaN spreads beyond its windows, and `spectral`
turns exact zeros and ties into rounding noise.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from fnn.ops.windows import Windows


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
    stacked = [jax.lax.slice_in_dim(lines, i, i + (rows - 1) * down + 1, down, 1) for i in starts]
    y = jnp.concatenate(stacked, -1).reshape(n * rows * len(pieces), len(matrix)) @ matrix
    return y.reshape(n, rows, columns, out)


def tile_width(windows: Windows) -> int:
    """Wider tiles multiply more zeros, and narrower ones copy more. On LeNet, 8 beat 4 and 12."""
    return max(size for size in range(1, 9) if windows.output[1] % size == 0)


def spectral(x: jax.Array, w: jax.Array, windows: Windows) -> jax.Array:
    """Mix the channels frequency by frequency, with the DFTs as matrices: for small maps."""
    n, (channels, out) = x.shape[0], w.shape[-2:]
    of_input, of_kernel, inverse = (matrix.astype(x.dtype) for matrix in _transforms(windows))
    pixels = x.reshape(n, of_input.shape[1], channels).swapaxes(0, 1)
    spectrum = jnp.tensordot(of_input, pixels, 1)
    response = jnp.tensordot(of_kernel, w.reshape(-1, channels, out), 1)
    y = jnp.tensordot(inverse, spectrum @ response, 1)
    return y.swapaxes(0, 1).reshape(n, *windows.output, out)


def periods(windows: Windows) -> tuple[int, ...]:
    """The DFT's length on each axis. It wraps around, so both ends share their zeros."""
    axes = zip(windows.size, windows.padding, strict=True)
    return tuple(n + max(pair) for n, pair in axes)


@functools.lru_cache(maxsize=32)
def _transforms(windows: Windows) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Real matrices A, G and B such that the convolution is `B @ ((A @ x) * (G @ w))`."""
    period = np.array(periods(windows))

    def grid(shape: Any) -> NDArray[Any]:
        return np.indices(shape).reshape(windows.rank, -1).T

    # The input is real, so of each pair of conjugate frequencies one is enough.
    frequencies = grid(period)
    index, twin = np.arange(len(frequencies)), np.ravel_multi_index(-frequencies.T, period, "wrap")
    frequencies, paired = frequencies[index <= twin], (index < twin)[index <= twin]

    def waves(positions: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(np.exp(2j * np.pi * (frequencies / period) @ positions.T))

    x = waves(grid(windows.size) + [before for before, _ in windows.padding]).conj()
    w = waves(grid(windows.window) * windows.dilation)
    y = waves(grid(windows.output) * windows.stride) * (1 + paired[:, None]) / period.prod()
    # Gauss's product takes three real multiplications: c(a + b), a(d - c) and b(c + d).
    return (
        np.concatenate([x.real + x.imag, x.real[paired], x.imag[paired]]),
        np.concatenate([w.real, (w.imag - w.real)[paired], (w.real + w.imag)[paired]]),
        np.concatenate([y.real - y.imag, -y.imag[paired], -y.real[paired]]).T,
    )
