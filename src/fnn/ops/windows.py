"""The geometry of a sliding window, shared by convolution and pooling."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnn.checks.arguments import check_choice, check_int
from fnn.core.errors import ArgumentError, ShapeError

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]
Pairs: TypeAlias = tuple[tuple[int, int], ...]


def per_axis(name: str, value: Sizes, rank: int, minimum: int = 1) -> tuple[int, ...]:
    values = value if isinstance(value, list | tuple) else [value] * rank
    if len(values) != rank:
        raise ArgumentError(f"{name} must be one integer or {rank} of them; got {value!r}")
    return tuple(check_int(name, item, minimum) for item in values)


def nominal(batch: Any) -> int:
    """A batch size to plan with. An exported program's is symbolic, and cannot be compared."""
    return batch if isinstance(batch, int) else 32


def is_free(*sizes: Any) -> bool:
    """Whether any of these is an export's free size, which is no number."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def numpy_for(*sizes: Any) -> Any:
    """NumPy, to work out places ahead of time, or `jax.numpy` if a size is free."""
    return jnp if is_free(*sizes) else np


def interleave(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [n for pair in zip(first, second, strict=True) for n in pair]


def check_padding(padding: Padding, rank: int) -> str | Pairs:
    """`"SAME"`, or a `(before, after)` pair for each axis."""
    if isinstance(padding, str):
        check_choice("padding", padding, ["SAME", "VALID"])
        return padding if padding == "SAME" else ((0, 0),) * rank
    axes: Sequence[Any] = padding if isinstance(padding, Sequence) else [padding] * rank
    pairs = [axis if isinstance(axis, Sequence) else (axis, axis) for axis in axes]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ArgumentError(
            f"padding must be an integer, {rank} integers, {rank} (before, after) pairs, "
            f"'SAME' or 'VALID'; got {padding!r}"
        )
    return tuple((check_int("padding", a, 0), check_int("padding", b, 0)) for a, b in pairs)


@dataclasses.dataclass(frozen=True)
class Windows:
    """Where the windows lie on an input of spatial shape `size`."""

    size: tuple[int, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Pairs

    @classmethod
    def over(
        cls,
        shape: tuple[int, ...],
        window: tuple[int, ...],
        stride: Sizes,
        padding: Padding,
        dilation: Sizes = 1,
    ) -> "Windows":
        """The windows over an array of `shape`, which is `(..., *spatial, channels)`."""
        rank = len(window)
        if len(shape) <= rank:
            raise ShapeError(f"expected {rank} spatial axes, then channels; got shape {shape}")
        size = shape[-rank - 1 : -1]
        strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
        windows = cls(size, window, strides, dilations, ())
        pairs = check_padding(padding, rank)
        if isinstance(pairs, str):
            pairs = tuple(lax.padtype_to_pads(size, windows.span, strides, pairs))
        return dataclasses.replace(windows, padding=pairs)

    @property
    def rank(self) -> int:
        return len(self.window)

    @property
    def cells(self) -> int:
        return math.prod(self.window)

    @property
    def span(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.window, self.dilation, strict=True))

    @property
    def padded(self) -> tuple[int, ...]:
        return tuple(n + sum(pair) for n, pair in zip(self.size, self.padding, strict=True))

    @property
    def output(self) -> tuple[int, ...]:
        axes = zip(self.padded, self.span, self.stride, strict=True)
        return tuple((n - k) // s + 1 for n, k, s in axes)

    @property
    def edges(self) -> Pairs:
        """The padding that the windows reach. It is negative where they leave cells over."""
        axes = zip(self.size, self.padding, self.output, self.stride, self.span, strict=True)
        return tuple((lo, (m - 1) * s + k - n - lo) for n, (lo, _), m, s, k in axes)

    @property
    def reversed(self) -> Pairs:
        """The padding of the output in the convolution that gives the input's gradient."""
        return tuple(
            (k - 1 - lo, k - 1 - hi) for k, (lo, hi) in zip(self.span, self.edges, strict=True)
        )

    @property
    def settings(self) -> list[int]:
        """As the kernels take them."""
        axes = zip(self.window, self.stride, self.dilation, self.padding, strict=True)
        return [n for k, s, d, (before, _) in axes for n in (k, s, d, before)]

    def check_fit(self, shape: tuple[int, ...]) -> None:
        if any(n < 1 for n in (*self.output, *self.size)):
            raise ShapeError(
                f"the window spans {self.span}, but an input of shape {shape} is only "
                f"{self.padded} with its padding. Inputs are (batch, *spatial, channels)."
            )

    def pad(self, x: jax.Array, value: Any = 0) -> jax.Array:
        """Pad `(batch, *size, channels)`, and cut off the cells that no window reaches."""
        edges = [(*pair, 0) for pair in self.edges]
        if not any(map(any, edges)):
            return x
        return lax.pad(x, x.dtype.type(value), [(0, 0, 0), *edges, (0, 0, 0)])

    def transposed(self, dy: jax.Array) -> tuple[jax.Array, "Windows"]:
        """`dy`, spread and padded, and the windows over it in which each input cell was used."""
        edges = [(*pair, s - 1) for pair, s in zip(self.reversed, self.stride, strict=True)]
        spread = lax.pad(dy, dy.dtype.type(0), [(0, 0, 0), *edges, (0, 0, 0)])
        return spread, Windows.over(spread.shape, self.window, 1, 0, self.dilation)

    def shifts(self, padded: jax.Array) -> Iterator[jax.Array]:
        """For each cell of the window in row-major order, its value in every window."""
        for cell in itertools.product(*map(range, self.window)):
            start = [i * d for i, d in zip(cell, self.dilation, strict=True)]
            axes = zip(start, self.output, self.stride, strict=True)
            stop = [i + (m - 1) * s + 1 for i, m, s in axes]
            limit = (padded.shape[0], *stop, padded.shape[-1])
            yield lax.slice(padded, (0, *start, 0), limit, (1, *self.stride, 1))

    def tiles(self, x: jax.Array) -> jax.Array:
        """`x` with the `cell_axes`, for windows that lie edge to edge."""
        return self.pad(x).reshape(x.shape[0], *interleave(self.output, self.window), x.shape[-1])

    @property
    def cell_axes(self) -> tuple[int, ...]:
        return tuple(range(2, 2 * self.rank + 1, 2))

    def reduce(self, x: jax.Array, start: Any, op: Callable[..., Any]) -> jax.Array:
        window, stride = (1, *self.window, 1), (1, *self.stride, 1)
        padding = (0, 0), *self.padding, (0, 0)
        y: jax.Array = lax.reduce_window(x, start, op, window, stride, padding)
        return y

    def batched(self, fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """Apply `fn`, which takes one batch axis, to an array that has any number of them."""
        leading = x.shape[: -self.rank - 1]
        y = fn(x.reshape(math.prod(leading), *x.shape[len(leading) :]))
        return y.reshape(*leading, *y.shape[1:])
