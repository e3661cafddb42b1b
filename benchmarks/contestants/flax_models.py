import flax
import jax
import optax
from flax import nnx

from benchmarks.contestants import optax_recipe

VERSION = f"{flax.__version__}, JAX {jax.__version__}"


class CNN(nnx.Module):
    def __init__(self, rngs):
        self.conv1 = nnx.Conv(1, 20, (5, 5), padding="VALID", rngs=rngs)
        self.conv2 = nnx.Conv(20, 50, (5, 5), padding="VALID", rngs=rngs)
        self.fc = nnx.Linear(800, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.conv1(x)), (2, 2), (2, 2))
        x = nnx.max_pool(nnx.relu(self.conv2(x)), (2, 2), (2, 2))
        return self.fc(x.reshape(len(x), -1))


MODELS = {"cnn": CNN, "regression": lambda rngs: nnx.Linear(13, 1, rngs=rngs)}


class Contestant:
    """Split once and merged under `jax.jit`, which Flax's own guide gives as its fastest form."""

    def __init__(self, name, workload, variant, data):
        graph, params, rest = nnx.split(MODELS[name](nnx.Rngs(0)), nnx.Param, ...)
        optimizer = optax_recipe.optimizer(workload)

        def loss(params, rest, x, y):
            model = nnx.merge(graph, params, rest, copy=True)
            return optax_recipe.loss(workload, model(x), y), nnx.state(model, nnx.Not(nnx.Param))

        def step(leaves, batch):
            params, rest, slots = jax.tree.unflatten(structure, leaves)
            (value, rest), grads = jax.value_and_grad(loss, has_aux=True)(params, rest, *batch)
            updates, slots = optimizer.update(grads, slots, params)
            return jax.tree.leaves((optax.apply_updates(params, updates), rest, slots)), value

        self.state, structure = jax.tree.flatten((params, rest, optimizer.init(params)))
        self.epoch, self.steps = optax_recipe.python_loop(step, data), len(data[0])

    def train(self):
        self.state = jax.block_until_ready(self.epoch(self.state))
        return self.steps
