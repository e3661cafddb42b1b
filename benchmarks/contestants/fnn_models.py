import jax
import jax.numpy as jnp

import fnn
from benchmarks.contestants import optax_recipe

VERSION = f"JAX {jax.__version__}"
MODELS = {"cnn": fnn.models.LeNet, "regression": lambda: fnn.nn.Linear(13, 1)}


class Contestant:
    """`make_step` under `jax.jit`, the same inside `lax.scan`, or `fit`."""

    def __init__(self, name, workload, variant, data):
        model, optimizer = MODELS[name](), optax_recipe.optimizer(workload)
        loss = fnn.losses.cross_entropy if workload.classes else fnn.losses.squared_error
        objective = fnn.supervised(loss)
        step = fnn.make_step(model, objective, optimizer)
        self.state, self.steps = (
            fnn.TrainState.create(model, optimizer, jax.random.key(0)),
            len(data[0]),
        )

        if variant == "fit":
            rows = tuple(array.reshape(-1, *array.shape[2:]) for array in data)
            batches = fnn.data.Batches(rows, workload.shape[0])
            self.epoch = lambda state: fnn.fit(
                model, objective, optimizer, batches, state=state, progress=False
            )[0]
        elif variant == "scan":
            scan = jax.jit(lambda state, data: jax.lax.scan(step, state, data), donate_argnums=0)
            stacked = jax.tree.map(jnp.asarray, data)
            self.epoch = lambda state: scan(state, stacked)[0]
        else:
            self.epoch = optax_recipe.python_loop(step, data)

    def train(self):
        self.state = jax.block_until_ready(self.epoch(self.state))
        return self.steps
