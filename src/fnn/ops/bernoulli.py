"""The masks of dropout."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnn.ops.operation import Arrays, Kernel, Operation, Types

# Smaller masks stay in stock primitives. The kernel counts in 32 bits.
_LEAST, _MOST = 2**18, 2**31
_STEPS = 2**23  # of a uniform float32


def bernoulli(key: jax.Array, chance: float, shape: tuple[Any, ...]) -> jax.Array:
    """`jax.random.bernoulli` in float32, bit for bit."""
    large = all(isinstance(n, int) for n in shape) and _LEAST <= math.prod(shape) <= _MOST
    if large and _is_counted(key):
        return _Bernoulli(chance, shape).run(jax.random.key_data(key))[0]
    return jax.random.bernoulli(key, jnp.float32(chance), shape)


def _is_counted(key: jax.Array) -> bool:
    """Whether each element's bits are a hash of its index, as they are by default."""
    return jax.config.jax_threefry_partitionable and jax.random.key_impl(key) == "threefry2x32"


def rows(key: jax.Array, chance: float, shape: tuple[int, ...], places: jax.Array) -> jax.Array:
    """`bernoulli(key, chance, shape)[..., places, :]` without the other rows.

    A key of another kind than JAX's default gives other draws than `bernoulli`, as fair as those.
    """
    from jax.extend.random import threefry2x32_p  # slow to import

    words = jax.random.key_data(key) if _is_counted(key) else jax.random.bits(key, (2,), "uint32")
    *leading, length, width = shape
    matrices = jnp.arange(math.prod(leading), dtype=jnp.uint32).reshape(*leading, 1, 1)
    row = matrices * length + places.astype(jnp.uint32)[:, None]
    low = row * width + jnp.arange(width, dtype=jnp.uint32)
    high = lax.mulhi(row, jnp.full_like(row, width)) + (low < row * width)
    first, second = threefry2x32_p.bind(*jnp.broadcast_arrays(*words, high, low))
    drawn: jax.Array = (first ^ second) >> 9 < _threshold(chance)
    return drawn


def _threshold(chance: float) -> int:
    return math.ceil(float(np.float32(chance)) * _STEPS)


@dataclasses.dataclass(frozen=True)
class _Bernoulli(Operation):
    chance: float
    shape: tuple[int, ...]

    def plain(self, *inputs: jax.Array) -> Arrays:
        key = jax.random.wrap_key_data(inputs[0], impl="threefry2x32")
        return [jax.random.bernoulli(key, jnp.float32(self.chance), self.shape)]

    def native(self, kernel: Kernel, results: Types, *inputs: jax.Array) -> Arrays:
        flat = [jax.ShapeDtypeStruct((math.prod(self.shape),), bool)]
        return [kernel("bernoulli", flat, inputs, [_threshold(self.chance)])[0].reshape(self.shape)]
