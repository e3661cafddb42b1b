"""Checks of the values in arrays. They raise where they can, and give NaN while tracing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.errors import ArgumentError


def in_range(indices: jax.Array, count: int, noun: str = "label") -> jax.Array:
    """Where `0 <= indices < count`."""
    indices = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))  # or `count` may wrap
    valid = (indices >= 0) & (indices < count)
    return require(valid, indices, f"{noun} {{}} is outside the range 0 to {count - 1}")


def is_distribution(rows: jax.Array, noun: str) -> jax.Array:
    """Where the last axis holds probabilities, give or take half-precision rounding."""
    low, total = rows.min(-1), rows.sum(-1)
    positive = require(~(low < 0), low, f"{noun} must be probabilities, but one is {{:g}}")
    summing = ~(abs(total - 1) > 0.02)
    return positive & require(summing, total, f"{noun} must sum to 1, but one row gives {{:g}}")


def require(valid: jax.Array, values: jax.Array, message: str) -> jax.Array:
    """Raise about the first invalid value. While tracing, leave the caller to put NaN there."""
    if not isinstance(valid, jax.core.Tracer) and not np.all(valid):
        value = np.asarray(jax.lax.stop_gradient(values))[~np.asarray(valid)][0]
        raise ArgumentError(message.format(value))
    return valid


def nan_unless(valid: jax.Array, values: jax.Array) -> jax.Array:
    """`values`, with NaN in place of the invalid ones and of their gradients."""
    # The product alone is not enough: XLA turns one with a converted boolean into a select.
    poison = nan_where(jnp.logical_not(valid), values.dtype)
    return values * (1 + poison) + poison


def nan_where(bad: jax.Array, dtype: Any) -> jax.Array:
    """NaN there, and zero elsewhere. A constant NaN would trip `jax.debug_nans` on clean data."""
    return (0 / jnp.where(bad, 0.0, 1.0)).astype(dtype)
