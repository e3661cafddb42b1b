"""Adam as TensorFlow 1 and Paddle's fluid compute it."""

import math

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from fnn.core.errors import ArgumentError, check_real
from fnn.core.paths import Tree


def adam_v1(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    mu_dtype: DTypeLike | None = None,
) -> optax.GradientTransformation:
    """Adam with the step `lr · sqrt(1 - b2^t) / (1 - b1^t) · m / (sqrt(v) + eps)`.

    `optax.adam` and PyTorch add `eps` after correcting `v`, which differs for small gradients.

    >>> optimizer = fnn.optim.adam_v1(1e-3)
    """
    if 1 in (check_real("b1", b1, 0, 1), check_real("b2", b2, 0, 1)):
        raise ArgumentError("b1 and b2 must be below 1")
    check_real("eps", eps, 0)

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        correction: jax.Array = -jnp.expm1((state.count + 1) * (math.log(b2) if b2 else -math.inf))
        adam = optax.scale_by_adam(b1, b2, eps / jnp.sqrt(correction), mu_dtype=mu_dtype)
        updates, state = adam.update(grads, state)
        return updates, state

    scale = optax.GradientTransformation(optax.scale_by_adam(mu_dtype=mu_dtype).init, update)
    return optax.chain(scale, optax.scale_by_learning_rate(learning_rate))
