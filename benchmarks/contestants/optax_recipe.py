"""The optimizer, the loss and the loop that the JAX libraries share."""

import functools

import jax
import optax

DEVICE = jax.default_backend()


def optimizer(workload):
    return (optax.adam if workload.classes else optax.sgd)(workload.learning_rate)


def loss(workload, outputs, targets):
    outputs = outputs.astype("float32")
    if workload.classes:
        return optax.softmax_cross_entropy_with_integer_labels(outputs, targets).mean()
    return optax.squared_error(outputs, targets).mean()


def python_loop(step, data):
    """An epoch of `step(state, batch)`, jitted with donation, on batches already on the device."""
    step, batches = jax.jit(step, donate_argnums=0), jax.device_put([*zip(*data, strict=True)])

    def train(state):
        for batch in batches:
            state, _ = step(state, batch)
        return state, len(batches)

    return train


def scan_loop(step, data, shuffles):
    """One `lax.scan` of `step` for each epoch, over the batches that `fnn.fit` takes."""
    count, size = data[0].shape[:2]
    rows = jax.device_put([array.reshape(-1, *array.shape[2:]) for array in data])
    stacked = jax.device_put(data)

    @functools.partial(jax.jit, donate_argnums=0)
    def in_order(state, batches):
        return jax.lax.scan(step, state, batches)

    @functools.partial(jax.jit, donate_argnums=0)
    def shuffled(state, rows, order):
        return jax.lax.scan(step, state, tuple(array[order] for array in rows))

    def train(state):
        if not shuffles:
            return in_order(state, stacked)[0], count
        from fnn.data.rows import permutation

        for epoch in range(shuffles):
            order = permutation(count * size, [0, epoch]).reshape(count, size)
            state, _ = shuffled(state, rows, order)
        return state, count * shuffles

    return train


class Looped:
    """A contestant made of `step(state, batch)` and `forward(state, x)`."""

    def __init__(self, step, forward, workload, variant, data):
        scanned = variant == "scan"
        self.loop = scan_loop(step, data, workload.shuffles) if scanned else python_loop(step, data)
        self.forward, self.x = jax.jit(forward), jax.device_put(data[0][0, :1])

    def train(self):
        self.state, steps = jax.block_until_ready(self.loop(self.state))
        return steps

    def infer(self):
        self.forward(self.state, self.x).block_until_ready()
        return 1
