"""Initializers, which make the first values of parameters and buffers.

Pass one to a layer, as in `fnn.nn.Linear(4, 8, weight_init=fnn.init.Normal(std=0.02))`, or to
`fnn.param`. An initializer is called as `init(key, shape, dtype)` and returns a new array, whereas
those of `torch.nn.init` fill a tensor in place. Initializers compare by value, and can be pickled.

Fans follow fnn's layout of weights, `(*window, inputs, outputs)`. Half-precision values are drawn
in float32 and then rounded.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import initializers
from jax.typing import DTypeLike

from fnn.checks.arguments import check_choice, check_real
from fnn.core.dtypes import narrowed
from fnn.core.errors import ArgumentError, ShapeError

__all__ = ["Constant", "Kaiming", "Normal", "Orthogonal", "TruncatedNormal", "Uniform", "Xavier"]

# Above the number of different shapes in a ResNet-50.
_KEPT_SHAPES = 32
# Drawing so many values takes far less time than compiling a draw of the exact number.
_STOCK_SIZES = 2**16, 2**20


class _Distribution(abc.ABC):
    _is_elementwise: ClassVar[bool] = False  # whether the values do not depend on the shape

    def __call__(
        self, key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32
    ) -> jax.Array:
        """Draws an array.

        Args:
            key: A random key, such as `jax.random.key(0)`. The same key gives the same values.
            shape: The shape of the result.
            dtype: A float type. Half-precision values are drawn in float32 and then rounded.

        Returns:
            A new array of that shape and type.

        Raises:
            ArgumentError: `dtype` is an integer or boolean type.
            ShapeError: `Xavier`, `Kaiming` or `Orthogonal` is asked for fewer than two axes.
        """
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise ArgumentError(f"{self} draws floats, not {jnp.dtype(dtype)}")
        wide, size = jnp.promote_types(dtype, jnp.float32), math.prod(shape)
        if self._is_elementwise and _gives_prefixes(key) and size <= _STOCK_SIZES[-1]:
            stock = self._draw(key, (min(n for n in _STOCK_SIZES if n >= size),), wide)
            if not (isinstance(stock, jax.core.Tracer) or stock.committed):
                values = np.asarray(stock)[:size].reshape(shape).astype(dtype)
                return jnp.asarray(jax.device_put(values))
        return self._draw(key, tuple(shape), wide).astype(dtype)

    @abc.abstractmethod
    def _draw(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        """The values, in at least float32."""

    def _fans(self, shape: tuple[int, ...]) -> tuple[int, int]:
        if len(shape) < 2:
            raise ShapeError(f"{self} needs a weight with inputs and outputs; got shape {shape}")
        return max(math.prod(shape[:-1]), 1), max(math.prod(shape[:-2]) * shape[-1], 1)


def _gives_prefixes(key: jax.Array) -> bool:
    """Whether a short draw is the start of a long one."""
    concrete = isinstance(key, jax.Array) and not isinstance(key, jax.core.Tracer)
    counted = concrete and jax.random.key_impl(key) == "threefry2x32"
    return counted and jax.config.jax_threefry_partitionable


@functools.lru_cache(maxsize=_KEPT_SHAPES)
def _compiled(
    draw: Callable[..., jax.Array], shape: tuple[int, ...], dtype: Any
) -> Callable[..., jax.Array]:
    """`draw(key, shape, dtype, *numbers)` as a function of the key and the numbers.

    Run eagerly, it would leave JAX with compilations for each shape, which add up over a sweep.
    """

    def values(key: jax.Array, *numbers: jax.Array) -> jax.Array:
        # A flat draw has the same values and compiles several times faster, but cannot be sharded.
        is_sharded = jax.typeof(key).sharding.mesh.size > 1
        layout = shape if is_sharded or draw is _orthogonal else (math.prod(shape),)
        return draw(key, layout, dtype, *numbers).reshape(shape)

    return jax.jit(values)


@functools.lru_cache(maxsize=_KEPT_SHAPES)
def _multiplier(shape: tuple[int, ...], dtype: Any) -> Callable[..., jax.Array]:
    return jax.jit(lambda noise, factor: noise * factor.astype(dtype))


def _scaled(noise: jax.Array, mean: float, std: float) -> jax.Array:
    """Each operation is on its own, since XLA would merge them, and so change what a seed gives."""
    return _shifted(_multiplier(noise.shape, noise.dtype)(noise, std), mean, std)


def _shifted(values: jax.Array, mean: float, std: float) -> jax.Array:
    return mean + values if mean or not std else values  # 0 + -0 is 0


def _normal(key: jax.Array, shape: tuple[int, ...], dtype: Any, std: jax.Array) -> jax.Array:
    return initializers.normal(std)(key, shape, dtype)


def _truncated(key: jax.Array, shape: tuple[int, ...], dtype: Any, bound: jax.Array) -> jax.Array:
    return jax.random.truncated_normal(key, -bound, bound, shape, dtype)


def _orthogonal(key: jax.Array, shape: tuple[int, ...], dtype: Any, gain: jax.Array) -> jax.Array:
    return initializers.orthogonal(gain)(key, (math.prod(shape[:-1]), shape[-1]), dtype)


def _centred(distribution: str, variance: float) -> _Distribution:
    bound = math.sqrt(3 * variance)
    return Uniform(-bound, bound) if distribution == "uniform" else Normal(0, math.sqrt(variance))


@dataclasses.dataclass(frozen=True)
class Constant:
    """Fills an array with one value.

    Args:
        value: The value of every element.

    Raises:
        ArgumentError: `value` is NaN, or is neither a number nor a bool.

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
        """Makes the array.

        Args:
            key: Unused. It is taken so that all initializers are called alike.
            shape: The shape of the result.
            dtype: A float, integer or boolean type.

        Returns:
            A new array of that shape and type, filled with `value`.

        Raises:
            ArgumentError: `dtype` is an integer type, and `value` is fractional or beyond its
                range.
        """
        if jnp.issubdtype(dtype, jnp.inexact):
            value = jnp.full((), self.value, jnp.promote_types(dtype, jnp.float32)).astype(dtype)
        elif float(self.value).is_integer():
            value = narrowed(int(self.value), dtype, f"the array of {self}")
        else:
            raise ArgumentError(f"{self} does not fit {jnp.dtype(dtype)}")
        if isinstance(value, jax.core.Tracer):
            return jnp.full(shape, value)
        filled: jax.Array = jax.device_put(np.full(shape, np.asarray(value)))  # compiles nothing
        return filled


@dataclasses.dataclass(frozen=True)
class Normal(_Distribution):
    """Draws each element from a normal distribution, which is not truncated.

    Args:
        mean: The distribution's mean. It comes first, so write `Normal(std=0.02)` to set the
            spread.
        std: Its standard deviation.

    Raises:
        ArgumentError: An argument is not a number, or `std` is negative.

    >>> values = fnn.init.Normal(std=0.02)(jax.random.key(0), (1000,))
    >>> print(f"{np.std(values):.2f}")
    0.02
    """

    mean: float = 0.0
    std: float = 1.0

    _is_elementwise = True

    def __post_init__(self) -> None:
        check_real("mean", self.mean)
        check_real("std", self.std, 0)

    def _draw(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        if jax.__version_info__ < (0, 12):  # where JAX's initializer rounds before it scales
            return _scaled(_compiled(jax.random.normal, shape, dtype)(key), self.mean, self.std)
        return _shifted(_compiled(_normal, shape, dtype)(key, self.std), self.mean, self.std)


@dataclasses.dataclass(frozen=True)
class TruncatedNormal(Normal):
    """Draws each element from a normal distribution that is cut off at `mean ± 2 * std`.

    PyTorch's `trunc_normal_` instead cuts at the absolute values -2 and 2, whatever its `std`.

    Args:
        mean: The distribution's mean.
        std: The standard deviation before the cut. That of the values is about `0.88 * std`.

    Raises:
        ArgumentError: An argument is not a number, or `std` is negative.

    >>> values = fnn.init.TruncatedNormal(std=0.5)(jax.random.key(0), (1000,))
    >>> print(f"{np.abs(values).max():.1f}")
    1.0
    """

    def _draw(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return _scaled(_compiled(_truncated, shape, dtype)(key, 2), self.mean, self.std)


@dataclasses.dataclass(frozen=True)
class Uniform(_Distribution):
    """Draws each element uniformly between `low` and `high`.

    Args:
        low, high: The bounds. The default range is -1 to 1, whereas PyTorch's is 0 to 1.

    Raises:
        ArgumentError: A bound is not a number, or `high` is below `low`.

    >>> values = fnn.init.Uniform(2, 3)(jax.random.key(0), (1000,))
    >>> print(f"{np.min(values):.1f} {np.max(values):.1f}")
    2.0 3.0
    """

    low: float = -1.0
    high: float = 1.0

    _is_elementwise = True

    def __post_init__(self) -> None:
        check_real("high", self.high, check_real("low", self.low))

    def _draw(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return _compiled(jax.random.uniform, shape, dtype)(key, self.low, self.high)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Xavier(_Distribution):
    """Xavier (Glorot) initialization, with mean 0 and variance `gain² * 2 / (fan_in + fan_out)`.

    For a weight of shape `(*window, inputs, outputs)`, `fan_in` is `inputs` and `fan_out` is
    `outputs`, each multiplied by the number of cells in the window. A `Linear` has no window.

    Args:
        distribution: "uniform" is PyTorch's `xavier_uniform_`, and "normal" is its
            `xavier_normal_`. The normal distribution is not truncated.
        gain: A factor on the standard deviation.

    Raises:
        ArgumentError: `distribution` is unknown, or `gain` is negative.

    >>> weight = fnn.init.Xavier()(jax.random.key(0), (50, 150))
    >>> print(f"{np.var(weight):.3f}")
    0.010
    """

    distribution: Literal["uniform", "normal"] = "uniform"
    gain: float = 1.0

    def __post_init__(self) -> None:
        check_choice("distribution", self.distribution, ["uniform", "normal"])
        check_real("gain", self.gain, 0)

    def _draw(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        variance = 2 * self.gain**2 / sum(self._fans(shape))
        return _centred(self.distribution, variance)(key, shape, dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kaiming(_Distribution):
    """Kaiming (He) initialization, with mean 0 and variance `2 / ((1 + negative_slope²) * fan)`.

    For a weight of shape `(*window, inputs, outputs)`, `fan_in` is `inputs` and `fan_out` is
    `outputs`, each multiplied by the number of cells in the window. A `Linear` has no window.

    Args:
        distribution: "normal" is PyTorch's `kaiming_normal_`, and "uniform" is its
            `kaiming_uniform_`. Unlike in JAX's `he_normal`, the normal distribution is not
            truncated.
        mode: Which fan to use. "fan_in" preserves the variance of the activations, and "fan_out"
            that of the gradients.
        negative_slope: The slope of the leaky ReLU that follows the layer, or 0 for a ReLU. This is
            PyTorch's `a`.

    Raises:
        ArgumentError: `distribution` or `mode` is unknown, or `negative_slope` is not a number.

    >>> weight = fnn.init.Kaiming()(jax.random.key(0), (200, 50))
    >>> print(f"{np.var(weight):.3f}")
    0.010
    """

    distribution: Literal["uniform", "normal"] = "normal"
    mode: Literal["fan_in", "fan_out"] = "fan_in"
    negative_slope: float = 0.0

    def __post_init__(self) -> None:
        check_choice("distribution", self.distribution, ["uniform", "normal"])
        check_choice("mode", self.mode, ["fan_in", "fan_out"])
        check_real("negative_slope", self.negative_slope)

    def _draw(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        variance = 2 / (1 + self.negative_slope**2) / self._fans(shape)[self.mode == "fan_out"]
        return _centred(self.distribution, variance)(key, shape, dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Orthogonal(_Distribution):
    """Draws a random orthogonal matrix, and multiplies it by `gain`.

    The last axis of the weight gives the columns, and all the other axes together give the rows.
    The columns are orthonormal, or the rows are if there are fewer of them.

    Args:
        gain: A factor on every element.

    Raises:
        ArgumentError: `gain` is not a number.

    >>> weight = np.asarray(fnn.init.Orthogonal()(jax.random.key(0), (3, 2)))
    >>> np.allclose(weight.T @ weight, np.eye(2), atol=1e-5)
    True
    """

    gain: float = 1.0

    def __post_init__(self) -> None:
        check_real("gain", self.gain)

    def _draw(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        self._fans(shape)
        return _compiled(_orthogonal, shape, dtype)(key, self.gain)
