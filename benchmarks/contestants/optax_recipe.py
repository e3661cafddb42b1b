"""The optimizer, the loss and the loop that the JAX libraries share."""

import jax
import optax


def optimizer(workload):
    return (optax.adam if workload.classes else optax.sgd)(workload.learning_rate)


def loss(workload, outputs, targets):
    if workload.classes:
        return optax.softmax_cross_entropy_with_integer_labels(outputs, targets).mean()
    return optax.squared_error(outputs, targets).mean()


def python_loop(step, data):
    """An epoch of `step(state, batch)`, jitted with donation, on batches already on the device."""
    step, batches = jax.jit(step, donate_argnums=0), jax.device_put([*zip(*data, strict=True)])

    def epoch(state):
        for batch in batches:
            state, _ = step(state, batch)
        return state

    return epoch
