import equinox as eqx
import jax
import numpy as np
from equinox import nn

from benchmarks.contestants import optax_recipe
from benchmarks.workloads import resnet_stages

VERSION = eqx.__version__
DEVICE = optax_recipe.DEVICE
RELU = nn.Lambda(jax.nn.relu)


def cnn(keys):
    return [
        *(nn.Conv2d(1, 20, 5, key=next(keys)), RELU, nn.MaxPool2d(2, 2)),
        *(nn.Conv2d(20, 50, 5, key=next(keys)), RELU, nn.MaxPool2d(2, 2)),
        *(nn.Lambda(jax.numpy.ravel), nn.Linear(800, 10, key=next(keys))),
    ]


def mlp(keys):
    first, second, last = (
        nn.Linear(*n, key=next(keys)) for n in [(784, 512), (512, 256), (256, 10)]
    )
    return [first, RELU, second, RELU, last]


def normed_conv(keys, inputs, outputs, window, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, window, stride, window // 2, 1, groups, False, key=next(keys))
    return conv, nn.BatchNorm(outputs, "batch", mode="batch")


def classifier(keys, *layers, head=(64, 10)):
    return [*layers, nn.Lambda(lambda x: x.mean((1, 2))), nn.Linear(*head, key=next(keys))]


class Block(nn.StatefulLayer):
    body: nn.Sequential
    skip: nn.Sequential

    def __init__(self, keys, inputs, width, stride):
        first, second = (
            normed_conv(keys, inputs, width, 3, stride),
            normed_conv(keys, width, width, 3),
        )
        self.body = nn.Sequential([*first, RELU, *second])
        self.skip = nn.Sequential(normed_conv(keys, inputs, width, 1, stride) if stride > 1 else [])

    def __call__(self, x, state, *, key=None):
        y, state = self.body(x, state)
        x, state = self.skip(x, state)
        return jax.nn.relu(x + y), state


def resnet(keys, large=False):
    blocks = [Block(keys, *sizes) for stage in resnet_stages(large) for sizes in stage]
    if not large:
        return classifier(keys, *normed_conv(keys, 3, 16, 3), RELU, *blocks)
    stem = *normed_conv(keys, 3, 64, 7, 2), RELU, nn.MaxPool2d(3, 2, 1)
    return classifier(keys, *stem, *blocks, head=(512, 1000))


def separable(keys):
    sizes = [(3, 64, 3), *[(64, 64, 3, 1, 64), (64, 64, 1)] * 4]
    return classifier(keys, *(layer for s in sizes for layer in (*normed_conv(keys, *s), RELU)))


class GPT(eqx.Module):
    tables: list
    blocks: list
    norm: nn.LayerNorm

    def __init__(self, keys):
        biases = {f"use_{part}_bias": True for part in ("query", "key", "value", "output")}

        def block():
            up, down = nn.Linear(256, 1024, key=next(keys)), nn.Linear(1024, 256, key=next(keys))
            mlp = nn.Sequential([nn.LayerNorm(256), up, nn.Lambda(jax.nn.gelu), down])
            return nn.LayerNorm(256), nn.MultiheadAttention(4, 256, **biases, key=next(keys)), mlp

        tables = (0.02 * jax.random.normal(next(keys), (256, 256)) for _ in range(2))
        self.tables = [nn.Embedding(weight=table) for table in tables]
        self.blocks, self.norm = [block() for _ in range(4)], nn.LayerNorm(256)

    def __call__(self, tokens, *, key=None):
        x = jax.vmap(self.tables[0])(tokens) + self.tables[1].weight
        for norm, attention, mlp in self.blocks:
            y = jax.vmap(norm)(x)
            x = x + attention(y, y, y, np.tri(256, dtype=bool))
            x = x + jax.vmap(mlp)(x)
        return jax.vmap(self.norm)(x) @ self.tables[0].weight.T


class LastState(eqx.Module):
    cell: nn.LSTMCell

    def __call__(self, xs, *, key=None):
        zeros = jax.numpy.zeros(256)
        return jax.lax.scan(lambda state, x: (self.cell(x, state), None), (zeros, zeros), xs)[0][0]


MODELS = {
    "cnn": cnn,
    "mlp": mlp,
    "resnet": resnet,
    "resnet18": lambda keys: resnet(keys, large=True),
    "separable": separable,
    "gpt": lambda keys: [GPT(keys)],
    "lstm": lambda keys: [
        LastState(nn.LSTMCell(256, 256, key=next(keys))),
        nn.Linear(256, 10, key=next(keys)),
    ],
    "regression": lambda keys: [nn.Linear(13, 1, key=next(keys))],
}


class Contestant(optax_recipe.Looped):
    """Flattened outside the step, as Equinox's guide to low-overhead loops has it."""

    def __init__(self, name, workload, variant, data):
        keys = iter(jax.random.split(jax.random.key(0), 64))
        model, statistics = nn.make_with_state(nn.Sequential)(MODELS[name](keys))
        params, static = eqx.partition(model, eqx.is_inexact_array)
        optimizer = optax_recipe.optimizer(workload)

        def forward(leaves, x):
            return batched(*jax.tree.unflatten(structure, leaves)[:2], x, inference=True)[0]

        def batched(params, statistics, x, inference=False):
            model = nn.inference_mode(eqx.combine(params, static), inference)
            return jax.vmap(model, (0, None), (0, None), "batch")(x, statistics)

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
        super().__init__(step, forward, workload, variant, data)
