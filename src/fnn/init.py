"""Initializers. They compare by value and pickle, and are called as `init(key, shape, dtype)`.

Half-precision values are drawn in float32 and then rounded. Fans follow fnn's layouts: the last
axis of a weight is its outputs, the one before it its inputs, and the rest are the window.
"""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.nn import initializers
from jax.typing import DTypeLike

from fnn.core.errors import ArgumentError, ShapeError, check_choice, check_real

__all__ = ["Constant", "Kaiming", "Normal", "Orthogonal", "TruncatedNormal", "Uniform", "Xavier"]


class _Distribution(abc.ABC):
    def __call__(
        self, key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32
    ) -> jax.Array:
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise ArgumentError(f"{self} draws floats, not {jnp.dtype(dtype)}")
        drawn = self._draw(key, tuple(shape), jnp.promote_types(dtype, jnp.float32))
        return drawn.reshape(shape).astype(dtype)

    @abc.abstractmethod
    def _draw(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        """The values, which may be flat."""

    def _fans(self, shape: tuple[int, ...]) -> tuple[int, int]:
        if len(shape) < 2:
            raise ShapeError(f"{self} needs a weight with inputs and outputs; got shape {shape}")
        return max(math.prod(shape[:-1]), 1), max(math.prod(shape[:-2]) * shape[-1], 1)


def _layout(key: jax.Array, shape: tuple[int, ...]) -> tuple[int, ...]:
    """A flat draw has the same values and compiles several times faster, but cannot be sharded."""
    return shape if jax.typeof(key).sharding.mesh.size > 1 else (math.prod(shape),)


def _centred(distribution: str, variance: float) -> _Distribution:
    bound = math.sqrt(3 * variance)
    return Uniform(-bound, bound) if distribution == "uniform" else Normal(0, math.sqrt(variance))


@dataclasses.dataclass(frozen=True)
class Constant:
    """Every element is `value`.

    >>> fnn.init.Constant(1.5)(jax.random.key(0), (2,), jnp.float32)
    Array([1.5, 1.5], dtype=float32)
    """

    value: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.value, bool):
            check_real("value", self.value)

    def __call__(
        self, key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32
    ) -> jax.Array:
        if jnp.issubdtype(dtype, jnp.inexact):
            return jnp.full(shape, self.value, jnp.promote_types(dtype, jnp.float32)).astype(dtype)
        if not float(self.value).is_integer():
            raise ArgumentError(f"{self} does not fit {jnp.dtype(dtype)}")
        return jnp.full(shape, int(self.value), dtype)


@dataclasses.dataclass(frozen=True)
class Normal(_Distribution):
    """A normal distribution, not truncated."""

    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        check_real("mean", self.mean)
        check_real("std", self.std, 0)

    def _draw(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return self.mean + initializers.normal(self.std)(key, _layout(key, shape), dtype)


@dataclasses.dataclass(frozen=True)
class TruncatedNormal(Normal):
    """A normal distribution cut off two `std` from its mean, which leaves a spread of 0.88 `std`.

    PyTorch's `trunc_normal_` cuts at the absolute values -2 and 2 instead.
    """

    def _draw(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return self.mean + initializers.truncated_normal(self.std)(key, _layout(key, shape), dtype)


@dataclasses.dataclass(frozen=True)
class Uniform(_Distribution):
    """Uniform between `low` and `high`. PyTorch's default range is 0 to 1."""

    low: float = -1.0
    high: float = 1.0

    def __post_init__(self) -> None:
        check_real("high", self.high, check_real("low", self.low))

    def _draw(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return jax.random.uniform(key, _layout(key, shape), dtype, self.low, self.high)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Xavier(_Distribution):
    """Variance `gain² · 2 / (fan_in + fan_out)`. The normal form is not truncated."""

    distribution: Literal["uniform", "normal"] = "uniform"
    gain: float = 1.0

    def __post_init__(self) -> None:
        check_choice("distribution", self.distribution, ["uniform", "normal"])
        check_real("gain", self.gain, 0)

    def _draw(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        variance = 2 * self.gain**2 / sum(self._fans(shape))
        return _centred(self.distribution, variance)._draw(key, shape, dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kaiming(_Distribution):
    """Variance `2 / ((1 + negative_slope²) · fan)`. Unlike JAX's `he_normal`, not truncated."""

    distribution: Literal["uniform", "normal"] = "normal"
    mode: Literal["fan_in", "fan_out"] = "fan_in"
    negative_slope: float = 0.0

    def __post_init__(self) -> None:
        check_choice("distribution", self.distribution, ["uniform", "normal"])
        check_choice("mode", self.mode, ["fan_in", "fan_out"])
        check_real("negative_slope", self.negative_slope)

    def _draw(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        variance = 2 / (1 + self.negative_slope**2) / self._fans(shape)[self.mode == "fan_out"]
        return _centred(self.distribution, variance)._draw(key, shape, dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Orthogonal(_Distribution):
    """`gain` times a random orthogonal matrix, with all axes but the last as its rows."""

    gain: float = 1.0

    def __post_init__(self) -> None:
        check_real("gain", self.gain)

    def _draw(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return initializers.orthogonal(self.gain)(key, (self._fans(shape)[0], shape[-1]), dtype)
