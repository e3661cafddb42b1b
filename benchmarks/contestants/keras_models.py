import itertools

import jax
import keras
from keras import layers, ops

from benchmarks.contestants import optax_recipe
from benchmarks.workloads import resnet_stages

VERSION = keras.__version__
DEVICE = optax_recipe.DEVICE


def cnn(x):
    for filters in (20, 50):
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 5, activation="relu")(x))
    return layers.Dense(10)(layers.Flatten()(x))


def mlp(x):
    return layers.Dense(10)(layers.Dense(256, "relu")(layers.Dense(512, "relu")(x)))


def normed_conv(x, filters, window, stride=1):
    x = layers.Conv2D(filters, window, stride, "same", use_bias=False)(x)
    return layers.BatchNormalization()(x)


def resnet(x, large=False):
    x = ops.relu(normed_conv(x, 64, 7, 2) if large else normed_conv(x, 16, 3))
    x = layers.MaxPooling2D(3, 2, "same")(x) if large else x
    for _, width, stride in itertools.chain(*resnet_stages(large)):
        y = normed_conv(ops.relu(normed_conv(x, width, 3, stride)), width, 3)
        x = ops.relu(y + (normed_conv(x, width, 1, stride) if stride > 1 else x))
    return layers.Dense(1000 if large else 10)(ops.mean(x, (1, 2)))


def separable(x):
    x = ops.relu(normed_conv(x, 64, 3))
    for _ in range(4):
        x = layers.DepthwiseConv2D(3, padding="same", use_bias=False)(x)
        x = ops.relu(normed_conv(ops.relu(layers.BatchNormalization()(x)), 64, 1))
    return layers.Dense(10)(ops.mean(x, (1, 2)))


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=shape[1:])

    def call(self, x):
        return x + self.table


def gpt(tokens):
    table = layers.ReversibleEmbedding(256, 256)
    x = Positions()(table(tokens))
    for _ in range(4):
        y = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 64)(y, y, use_causal_mask=True)
        y = layers.Dense(1024)(layers.LayerNormalization()(x))
        x = x + layers.Dense(256)(ops.gelu(y, approximate=True))
    return table(layers.LayerNormalization()(x), reverse=True)


MODELS = {
    "cnn": cnn,
    "mlp": mlp,
    "resnet": resnet,
    "resnet18": lambda x: resnet(x, large=True),
    "separable": separable,
    "gpt": gpt,
    "lstm": lambda x: layers.Dense(10)(layers.LSTM(256)(x)),
    "regression": lambda x: layers.Dense(1)(x),
}


class Contestant:
    """A long epoch goes through `fit`, 100 steps a call. A short one would pay for its set-up."""

    def __init__(self, name, workload, variant, data):
        inputs = keras.Input(workload.shape[1:], dtype=data[0].dtype.name)
        self.model = keras.Model(inputs, MODELS[name](inputs))
        self.data, self.size, self.steps = data, workload.shape[0], len(data[0])
        entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        optimizer = keras.optimizers.Adam if workload.classes else keras.optimizers.SGD
        self.model.compile(
            optimizer(workload.learning_rate),
            entropy if workload.classes else "mse",
            jit_compile=True,
            steps_per_execution=100 if self.steps > 100 else 1,
        )
        self.model.optimizer.build(self.model.trainable_variables)
        self.model._symbolic_build(data_batch=(data[0][0], data[1][0]))
        self.model.make_train_function()
        self.forward, self.x = jax.jit(self.model.stateless_call), jax.device_put(data[0][0, :1])
        groups = ("trainable", "non_trainable", "metrics")
        *weights, metrics = (getattr(self.model, f"{group}_variables") for group in groups)
        variables = (*weights, self.model.optimizer.variables, metrics)
        self.state = tuple([jax.numpy.array(v.value) for v in group] for group in variables)
        self.batches = jax.device_put([*zip(*data, strict=True)])

        def step(state, batch):
            logs, state = self.model.train_step(state, batch)
            return state, logs

        self.scan = variant == "scan" and optax_recipe.scan_loop(step, data, workload.shuffles)

    def train(self):
        if self.scan:
            self.state, steps = jax.block_until_ready(self.scan(self.state))
            return steps
        if self.steps > 100:
            x, y = (array.reshape(-1, *array.shape[2:]) for array in self.data)
            self.model.fit(x, y, batch_size=self.size, shuffle=False, verbose=0)
            return self.steps
        for batch in self.batches:  # the compiled function that fit calls
            _, self.state = self.model.train_function(self.state, iter([batch]))
        jax.block_until_ready(self.state)
        return self.steps

    def infer(self):
        self.forward(*self.state[:2], self.x)[0].block_until_ready()
        return 1
