import jax
import keras
from keras import layers

VERSION = keras.__version__


def cnn(x):
    for filters in (20, 50):
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 5, activation="relu")(x))
    return layers.Dense(10)(layers.Flatten()(x))


MODELS = {"cnn": cnn, "regression": lambda x: layers.Dense(1)(x)}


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
        if self.steps > 100:
            return
        self.model.train_on_batch(data[0][0], data[1][0])
        groups = ("trainable", "non_trainable", "metrics")
        *weights, metrics = (getattr(self.model, f"{group}_variables") for group in groups)
        variables = (*weights, self.model.optimizer.variables, metrics)
        self.state = tuple([jax.numpy.array(v.value) for v in group] for group in variables)
        self.batches = jax.device_put([*zip(*data, strict=True)])

    def train(self):
        if self.steps > 100:
            x, y = (array.reshape(-1, *array.shape[2:]) for array in self.data)
            self.model.fit(x, y, batch_size=self.size, shuffle=False, verbose=0)
            return self.steps
        for batch in self.batches:  # the compiled function that fit calls
            _, self.state = self.model.train_function(self.state, iter([batch]))
        jax.block_until_ready(self.state)
        return self.steps
