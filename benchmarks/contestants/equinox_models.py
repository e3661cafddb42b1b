import equinox as eqx
import jax
import numpy as np
from equinox import nn

from benchmarks.contestants import optax_recipe

VERSION = eqx.__version__
RELU = nn.Lambda(jax.nn.relu)


def cnn(keys):
    return [
        *(nn.Conv2d(1, 20, 5, key=next(keys)), RELU, nn.MaxPool2d(2, 2)),
        *(nn.Conv2d(20, 50, 5, key=next(keys)), RELU, nn.MaxPool2d(2, 2)),
        *(nn.Lambda(jax.numpy.ravel), nn.Linear(800, 10, key=next(keys))),
    ]


MODELS = {"cnn": cnn, "regression": lambda keys: [nn.Linear(13, 1, key=next(keys))]}


class Contestant:
    """Flattened outside the step, as Equinox's guide to low-overhead loops has it."""

    def __init__(self, name, workload, variant, data):
        keys = iter(jax.random.split(jax.random.key(0), 64))
        model, statistics = nn.make_with_state(nn.Sequential)(MODELS[name](keys))
        params, static = eqx.partition(model, eqx.is_inexact_array)
        optimizer = optax_recipe.optimizer(workload)

        def batched(params, statistics, x):
            forward = eqx.combine(params, static)
            return jax.vmap(forward, (0, None), (0, None), "batch")(x, statistics)

        def loss(params, statistics, x, y):
            outputs, statistics = batched(params, statistics, x)
            return optax_recipe.loss(workload, outputs, y), statistics

        def step(leaves, batch):
            params, statistics, slots = jax.tree.unflatten(structure, leaves)
            (value, statistics), grads = jax.value_and_grad(loss, has_aux=True)(
                params, statistics, *batch
            )
            updates, slots = optimizer.update(grads, slots, params)
            return jax.tree.leaves((eqx.apply_updates(params, updates), statistics, slots)), value

        if len(workload.shape) == 4:
            data = np.moveaxis(data[0], -1, 2), data[1]
        self.state, structure = jax.tree.flatten((params, statistics, optimizer.init(params)))
        self.epoch, self.steps = optax_recipe.python_loop(step, data), len(data[0])

    def train(self):
        self.state = jax.block_until_ready(self.epoch(self.state))
        return self.steps
