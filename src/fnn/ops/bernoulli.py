"""The masks of dropout."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.ops.operation import Arrays, Kernel, Operation, Types

# Smaller masks stay in stock primitives. The kernel counts in 32 bits.
_LEAST, _MOST = 2**18, 2**31
_STEPS = 2**23  # of a uniform float32


def bernoulli(key: jax.Array, chance: float, shape: tuple[Any, ...]) -> jax.Array:
    """`jax.random.bernoulli` in float32, bit for bit."""
    large = all(isinstance(n, int) for n in shape) and _LEAST <= math.prod(shape) <= _MOST
    if (
        large
        and jax.config.jax_threefry_partitionable
        and jax.random.key_impl(key) == "threefry2x32"
    ):
        return _Bernoulli(chance, shape).run(jax.random.key_data(key))[0]
    return jax.random.bernoulli(key, jnp.float32(chance), shape)


@dataclasses.dataclass(frozen=True)
class _Bernoulli(Operation):
    chance: float
    shape: tuple[int, ...]

    def plain(self, *inputs: jax.Array) -> Arrays:
        key = jax.random.wrap_key_data(inputs[0], impl="threefry2x32")
        return [jax.random.bernoulli(key, jnp.float32(self.chance), self.shape)]

    def native(self, kernel: Kernel, results: Types, *inputs: jax.Array) -> Arrays:
        flat = [jax.ShapeDtypeStruct((math.prod(self.shape),), bool)]
        threshold = math.ceil(float(np.float32(self.chance)) * _STEPS)
        return [kernel("bernoulli", flat, inputs, [threshold])[0].reshape(self.shape)]
