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


class Looped:
    """A contestant made of `step(state, batch)` and `forward(state, x)`."""

    def __init__(self, step, forward, data):
        self.epoch, self.steps = python_loop(step, data), len(data[0])
        self.forward, self.x = jax.jit(forward), jax.device_put(data[0][0, :1])

    def train(self):
        self.state = jax.block_until_ready(self.epoch(self.state))
        return self.steps

    def infer(self):
        self.forward(self.state, self.x).block_until_ready()
        return 1
