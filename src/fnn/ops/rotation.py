"""Rotary positions."""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fnn.checks.arguments import check_int, check_real
from fnn.core.dtypes import floating, to_array, widened
from fnn.core.errors import ArgumentError, ShapeError

# From the angle that each pair of features turns by in one position, to the angle that is used.
Scaling: TypeAlias = Callable[[jax.Array], jax.Array]


def rotary(
    x: ArrayLike, positions: ArrayLike, *, base: float = 10_000.0, scaling: Scaling | None = None
) -> jax.Array:
    """Applies rotary position embeddings (RoPE) to queries or keys.

    Feature `i` is paired with feature `i + size / 2`, as in GPT-NeoX and in Llama's Hugging Face
    weights. Pair `i` is rotated by the angle `position * rate`, where its rate is
    `base ** (-2 * i / size)`. The rotation is computed in at least float32.

    Args:
        x: `(..., length, heads, size)`, where `size` is even.
        positions: The position of each token, `(..., length)`. Its leading axes broadcast against
            those of `x`, so `jnp.arange(length)` serves a whole batch.
        base: Sets the rates, which fall from 1 towards `1 / base`. Hugging Face calls it
            `rope_theta`.
        scaling: A `RotaryScaling`, or any function from the rates, `(size // 2,)`, to the rates to
            use instead.

    Returns:
        The rotated array, `(..., length, heads, size)`, in the type of `x`, or in float32 if `x`
            holds integers.

    Raises:
        ShapeError: `x` has fewer than three axes, `size` is odd, or `positions` does not fit `x`.
        ArgumentError: `base` is not positive.

    >>> fnn.ops.rotary(jnp.ones((10, 4, 8)), jnp.arange(10)).shape
    (10, 4, 8)
    """
    x, positions = floating(x), to_array(positions, "positions")
    if not isinstance(base, jax.core.Tracer) and not np.all(np.asarray(base) > 0):
        raise ArgumentError(f"base must be positive; got {base}")
    batches = zip(x.shape[:-3][::-1], positions.shape[:-1][::-1], strict=False)
    clash = any(a != b and 1 not in (a, b) for a, b in batches)
    if x.ndim < 3 or x.shape[-1] % 2 or positions.shape[-1:] != x.shape[-3:-2] or clash:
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
    """Slows the rotation of rotary position embeddings, to extend a model to a longer context.

    Pass it as the `scaling` of `rotary`, or as the `rotary_scaling` of `fnn.nn.MultiHeadAttention`.

    Args:
        factor: How many times more slowly the pairs of features rotate.
        trained_length: The context length that the model was first trained with. If it is None,
            every pair is slowed, which is linear scaling. Otherwise, as in Llama 3, a pair's
            treatment depends on how many full turns it makes within `trained_length` positions.
        min_turns, max_turns: A pair that makes fewer than `min_turns` turns is slowed by `factor`,
            and one that makes more than `max_turns` is left as it is. Between the two, the rates
            are blended. Neither has any effect without `trained_length`.

    Raises:
        ArgumentError: `factor` is below 1e-6, `trained_length` is not a positive integer, or
            `min_turns` is negative or not below `max_turns`.

    >>> fnn.ops.RotaryScaling(8.0, trained_length=100)(jnp.array([1.0, 0.008]))
    Array([1.   , 0.001], dtype=float32)
    """

    factor: float
    _: dataclasses.KW_ONLY
    trained_length: int | None = None
    min_turns: float = 1.0
    max_turns: float = 4.0

    def __post_init__(self) -> None:
        check_real("factor", self.factor, 1e-6)
        if self.trained_length is not None:
            check_int("trained_length", self.trained_length)
        if check_real("min_turns", self.min_turns, 0) >= check_real("max_turns", self.max_turns):
            raise ArgumentError(
                f"min_turns must be below max_turns; got {self.min_turns} and {self.max_turns}"
            )

    def __call__(self, rates: jax.Array) -> jax.Array:
        """Slows the rates of rotation.

        Args:
            rates: The angle in radians by which each pair of features turns from one position to
                the next, `(size // 2,)`.

        Returns:
            The rates to use instead, in the same shape.
        """
        if self.trained_length is None:
            return rates / self.factor
        turns = self.trained_length * rates / (2 * math.pi)
        kept = ((turns - self.min_turns) / (self.max_turns - self.min_turns)).clip(0, 1)
        return kept * rates + (1 - kept) * rates / self.factor
