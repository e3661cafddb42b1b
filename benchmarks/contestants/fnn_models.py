import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnn
from benchmarks.contestants import optax_recipe
from fnn import nn

VERSION = f"JAX {jax.__version__}"
DEVICE = optax_recipe.DEVICE


def separable():
    convs = [nn.Conv2d(3, 64, 3, padding=1, bias=False)]
    for _ in range(4):
        convs += [
            nn.Conv2d(64, 64, 3, padding=1, groups=64, bias=False),
            nn.Conv2d(64, 64, 1, bias=False),
        ]
    layers = [layer for conv in convs for layer in (conv, nn.BatchNorm(64), nn.ReLU())]
    return nn.Sequential(*layers, nn.GlobalAvgPool(), nn.Linear(64, 10))


class Recurrent(fnn.Module):
    def __init__(self):
        self.lstm, self.fc = nn.LSTM(256, 256), nn.Linear(256, 10)

    def __call__(self, x):
        return self.fc(self.lstm(x)[0][:, -1])


MODELS = {
    "cnn": fnn.models.LeNet,
    "mlp": lambda: fnn.models.MLP([784, 512, 256, 10]),
    "resnet": lambda: fnn.models.ResNet(20, 10),
    "resnet18": lambda: fnn.models.ResNet(18),
    "separable": separable,
    "gpt": lambda: fnn.models.GPT2(256, context=256, width=256, depth=4, heads=4),
    "lstm": Recurrent,
    "regression": lambda: nn.Linear(13, 1),
}


class Contestant:
    """`make_step` under `jax.jit`, `fit`, or a step written by hand, alone or in `lax.scan`."""

    def __init__(self, name, workload, variant, data):
        model, optimizer = MODELS[name](), optax_recipe.optimizer(workload)
        if workload.dtype != "float32":
            model = fnn.with_precision(model, compute=workload.dtype)
        loss = fnn.losses.cross_entropy if workload.classes else fnn.losses.squared_error
        objective = fnn.supervised(loss)
        step = fnn.make_step(model, objective, optimizer)
        self.state = fnn.TrainState.create(model, optimizer, jax.random.key(0))

        self.model, self.objective, self.batch = model, objective, (data[0][0], data[1][0])
        self.forward, self.x = jax.jit(fnn.predict, static_argnums=0), jnp.asarray(data[0][0, :1])
        self.dtype = workload.dtype

        def by_hand(state, batch):
            def mean_loss(params):
                outputs, ctx = model.run(
                    params, fnn.Context(train=True, buffers=state.buffers), batch[0]
                )
                return optax_recipe.loss(workload, outputs, batch[1]), ctx.buffers

            (value, buffers), grads = jax.value_and_grad(mean_loss, has_aux=True)(state.params)
            updates, slots = optimizer.update(grads, state.opt_state, state.params)
            params = optax.apply_updates(state.params, updates)
            return state.replace(params=params, buffers=buffers, opt_state=slots), value

        rows = tuple(array.reshape(-1, *array.shape[2:]) for array in data)
        batches = fnn.data.Batches(rows, workload.shape[0], shuffle=workload.shuffles > 0)
        epochs = workload.shuffles or workload.fit_epochs or 1

        def fit(state):
            state, _ = fnn.fit(
                model, objective, optimizer, batches, epochs=epochs, state=state, progress=False
            )
            return state, epochs * len(batches)

        if variant == "fit":
            self.loop = fit
        elif variant == "scan":
            self.loop = optax_recipe.scan_loop(by_hand, data, workload.shuffles)
        else:
            self.loop = optax_recipe.python_loop(by_hand if variant == "by-hand" else step, data)

    def train(self):
        self.state, steps = jax.block_until_ready(self.loop(self.state))
        return steps

    def infer(self):
        self.forward(self.model, self.state.params, self.state.buffers, self.x).block_until_ready()
        return 1

    def share_weights(self, path):
        """Write the weights under PyTorch's names, and return their loss on the first batch."""
        np.savez(path, **fnn.interop.to_torch(self.model, self.state.params, self.state.buffers))
        return fnn.evaluate(self.model, self.objective, self.state, [self.batch])["loss"]

    def multiply(self):
        """One large matrix product. Returns its floating-point operations."""
        size = 2048 if DEVICE == "cpu" else 8192  # a smaller one would time a GPU's launch
        matrix = jnp.ones((size, size), self.dtype)
        (matrix @ matrix).block_until_ready()
        return 2 * size**3
