"""Rotary positions."""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.arguments import check_int, check_real
from fnn.core.dtypes import floating, to_array, widened
from fnn.core.errors import ArgumentError, ShapeError

# From the angle that each pair of features turns by in one position, to the angle that is used.
Scaling: TypeAlias = Callable[[jax.Array], jax.Array]


def rotary(
    x: ArrayLike, positions: ArrayLike, *, base: float = 10_000.0, scaling: Scaling | None = None
) -> jax.Array:
    """Turn `x`, `(..., length, heads, size)`, by angles set by `positions`, `(..., length)`.

    Feature `i` pairs with `i + size / 2`, as in GPT-NeoX and Llama's Hugging Face weights.
    `scaling` is a `RotaryScaling`, or any function that changes the pairs' angles per position.

    >>> fnn.ops.rotary(jnp.ones((10, 4, 8)), jnp.arange(10)).shape
    (10, 4, 8)
    """
    x, positions = floating(x), to_array(positions, "positions")
    if x.ndim < 3 or x.shape[-1] % 2 or positions.shape[-1:] != x.shape[-3:-2]:
        raise ShapeError(
            f"expected (..., length, heads, an even size) and positions (..., length); got "
            f"{x.shape} and {positions.shape}"
        )
    first, second = jnp.split(widened(x), 2, -1)
    rates = base ** -(jnp.arange(first.shape[-1], dtype=first.dtype) / first.shape[-1])
    angles = positions[..., None, None] * (scaling(rates) if scaling else rates)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(turned, -1).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class RotaryScaling:
    """Rotary positions that turn `factor` times more slowly, for a longer context.

    Args:
        context: Without it, every pair of features is slowed. With it, as in Llama 3, those are
            that turn less than `low` times within so many positions. Those that turn more than
            `high` times stay as they are, and those between are blended.

    >>> fnn.ops.RotaryScaling(8.0, context=100)(jnp.array([1.0, 0.008]))
    Array([1.   , 0.001], dtype=float32)
    """

    factor: float
    _: dataclasses.KW_ONLY
    context: int | None = None
    low: float = 1.0
    high: float = 4.0

    def __post_init__(self) -> None:
        check_real("factor", self.factor, 1e-6)
        if self.context is not None:
            check_int("context", self.context)
        if check_real("low", self.low, 0) >= check_real("high", self.high):
            raise ArgumentError(f"low must be below high; got {self.low} and {self.high}")

    def __call__(self, rates: jax.Array) -> jax.Array:
        if self.context is None:
            return rates / self.factor
        turns = self.context * rates / (2 * math.pi)
        kept = ((turns - self.low) / (self.high - self.low)).clip(0, 1)
        return kept * rates + (1 - kept) * rates / self.factor
