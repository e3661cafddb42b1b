"""Matrices with which a one-dimensional convolution takes few multiplications."""

import dataclasses
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn.ops.windows import Windows

_TILE = 4
# Where Toom-Cook evaluates its polynomials, besides infinity. A half in place of -2 lessens the
# rounding error; more points would take it past 1e-5.
_POINTS = (0, 1, -1, 2, -0.5)


@dataclasses.dataclass(frozen=True)
class Form:
    """The convolution is `to_output @ ((of_input @ x) * repeat(of_kernel @ w, tiles))`."""

    of_input: NDArray[Any]
    of_kernel: NDArray[Any]
    to_output: NDArray[Any]

    @property
    def terms(self) -> int:
        return len(self.of_kernel)

    @property
    def tiles(self) -> int:
        return len(self.of_input) // self.terms


@functools.lru_cache(maxsize=64)
def toom_cook(axis: Windows) -> Form:
    """Winograd's minimal filtering, or the DFT where a window is too wide for its points."""
    (size,), (span,), (stride,), ((before, _),) = axis.size, axis.span, axis.stride, axis.padding
    terms, reach = _TILE + span - 1, (axis.output[0] - 1) * stride + 1
    tiles = -(-reach // _TILE)
    if terms > len(_POINTS) + 1:
        return fourier(axis)

    def evaluation(length: int) -> NDArray[Any]:
        return np.vstack([np.vander(_POINTS[: terms - 1], length, True), np.eye(length)[-1]])

    of_input = np.zeros((terms, tiles, before + size + tiles * _TILE + span))
    to_output = np.zeros((tiles * _TILE, terms, tiles))
    for tile, start in enumerate(range(0, reach, _TILE)):
        of_input[:, tile, start : start + terms] = np.linalg.inv(evaluation(terms)).T
        to_output[start : start + _TILE, :, tile] = evaluation(_TILE).T
    return Form(
        of_input[..., before : before + size].reshape(-1, size),
        evaluation(span)[:, :: axis.dilation[0]],
        to_output[:reach:stride].reshape(-1, terms * tiles),
    )


@functools.lru_cache(maxsize=64)
def fourier(axis: Windows) -> Form:
    """The DFT in real numbers. It wraps around, so both ends of the axis share their padding."""
    period = axis.size[0] + max(axis.padding[0])
    # The input is real, so of each pair of conjugate frequencies one is enough.
    frequencies = np.arange(period // 2 + 1)
    paired = 2 * frequencies % period > 0

    def waves(count: int, step: int, start: int = 0) -> NDArray[Any]:
        turns = np.outer(frequencies, start + step * np.arange(count)) / period
        return np.asarray(np.exp(2j * np.pi * turns))

    x = waves(axis.size[0], 1, axis.padding[0][0]).conj()
    w = waves(axis.window[0], axis.dilation[0])
    y = waves(axis.output[0], axis.stride[0]) * (1 + paired[:, None]) / period
    # Gauss's product takes three real multiplications: c(a + b), a(d - c) and b(c + d).
    return Form(
        np.concatenate([x.real + x.imag, x.real[paired], x.imag[paired]]),
        np.concatenate([w.real, (w.imag - w.real)[paired], (w.real + w.imag)[paired]]),
        np.concatenate([y.real - y.imag, -y.imag[paired], -y.real[paired]]).T,
    )
