"""Adam as TensorFlow 1 and Paddle's fluid compute it."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from fnn.checks.arguments import check_real
from fnn.core.errors import ArgumentError
from fnn.core.paths import Tree


def adam_v1(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    mu_dtype: DTypeLike | None = None,
) -> optax.GradientTransformation:
    """Adam as TensorFlow 1 computes it, for reproducing results that were obtained with it.

    Update `t` subtracts `lr · sqrt(1 - b2^t) / (1 - b1^t) · m / (sqrt(v) + eps)`, where `m` and `v`
    are the moving averages of the gradient and of its square. `optax.adam` and PyTorch add `eps`
    after correcting the bias of `v`, which gives larger steps for very small gradients.

    Args:
        learning_rate: The rate `lr`, or a schedule, which is a function from the step to the rate.
        b1, b2: The decays of `m` and of `v`, which PyTorch calls `betas`.
        eps: Added to `sqrt(v)` to avoid a division by zero.
        mu_dtype: The type in which `m` is stored. By default, it is that of the parameters.

    Returns:
        An optax optimizer.

    Raises:
        ArgumentError: `b1` or `b2` is outside `[0, 1)`, or `eps` is negative.

    >>> optimizer = fnn.optim.adam_v1(0.1)
    >>> update, _ = optimizer.update(jnp.array(5.0), optimizer.init(jnp.array(0.0)))
    >>> round(float(update), 3)
    -0.1
    """
    for name, value in {"b1": b1, "b2": b2, "eps": eps}.items():
        # optax.inject_hyperparams passes arrays, which may be traced.
        if not isinstance(value, jax.Array) and check_real(name, value, 0) >= 1 and name != "eps":
            raise ArgumentError(f"{name} must be below 1; got {value}")

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        correction = 1 - b2 ** (state.count + 1)
        adam = optax.scale_by_adam(b1, b2, eps / jnp.sqrt(correction), mu_dtype=mu_dtype)
        updates, state = adam.update(grads, state)
        return updates, state

    scale = optax.GradientTransformation(optax.scale_by_adam(mu_dtype=mu_dtype).init, update)
    return optax.chain(scale, optax.scale_by_learning_rate(learning_rate))
