"""Dropout."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.arguments import check_real
from fnn.core.dtypes import floating
from fnn.core.effects import is_training, next_key
from fnn.core.errors import ArgumentError
from fnn.core.module import Module


def check_rate(name: str, rate: float) -> float:
    if check_real(name, rate, 0, 1) == 1:
        raise ArgumentError(f"{name} is the share that is dropped, and 1 would drop everything")
    return float(rate)


class Dropout(Module):
    """In training, zeroes each element with probability `rate` and scales up the rest.

    >>> ctx = fnn.Context(train=True, key=jax.random.key(0))
    >>> y, ctx = fnn.nn.Dropout(0.5).run({}, ctx, jnp.ones(100))
    >>> jnp.unique(y)
    Array([0., 2.], dtype=float32)
    """

    def __init__(self, rate: float) -> None:
        self.rate = check_rate("rate", rate)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = floating(x)
        if not is_training(self) or self.rate == 0:
            return x
        keep = jax.random.bernoulli(next_key(self), jnp.float32(1 - self.rate), x.shape)
        return jnp.where(keep, x / (1 - self.rate), 0)
