"""A norm, a recurrent cell, a metric and a callback, written with public names alone."""

import jax
import jax.numpy as jnp
import numpy as np

import fnn


class Norm(fnn.Module, keeps_precision=True):
    """BatchNorm."""

    torch_convention = fnn.interop.TorchConvention(
        names={"gain": "weight", "shift": "bias", "centre": "running_mean", "spread": "running_var"}
    )

    def __init__(self, features: int, init: fnn.Initializer = fnn.init.Constant(1.0)):
        self.gain = fnn.param((features,), init)
        self.shift = fnn.param((features,), fnn.init.Constant())
        self.centre = fnn.Buffer((features,), fnn.init.Constant())
        self.spread = fnn.Buffer((features,), fnn.init.Constant(1.0))

    def __call__(self, x):
        if x.shape[-1:] != self.gain.shape:
            raise fnn.ShapeError(f"expected {len(self.gain)} channels; got {x.shape}")
        wide = jnp.asarray(x, jnp.promote_types(x.dtype, jnp.float32))
        mean, var = self.centre.value, self.spread.value.astype(wide.dtype)
        if fnn.is_training(self):
            rows = wide.reshape(-1, x.shape[-1])
            self.centre.set(0.9 * mean + 0.1 * rows.mean(0))
            self.spread.set(0.9 * var + 0.1 * rows.var(0, ddof=1))
            mean, var = rows.mean(0), rows.var(0)
        return ((wide - mean) * jax.lax.rsqrt(var + 1e-5) * self.gain + self.shift).astype(x.dtype)


class Cell(fnn.Module, keeps_precision=True):
    """Elman's."""

    torch_convention = fnn.interop.TorchConvention(
        names={"input": "{}_ih", "feedback": "weight_hh", "offset": "bias_hh"},
        layouts={"feedback": np.transpose},
    )

    def __init__(self, in_features, features):
        self.input = fnn.nn.Linear(in_features, features)
        self.feedback = fnn.param((features, features), fnn.init.Orthogonal())
        self.offset = fnn.param((features,), fnn.init.Constant())

    def __call__(self, x, state=None):
        given = self.input(x)
        held = 0 if state is None else state @ self.feedback
        state = jnp.tanh(given + held + self.offset).astype(given.dtype)
        return state, state


def matthews(logits, labels):
    """The correlation of two-class decisions with their labels."""
    table = jnp.zeros((2, 2)).at[labels, logits.argmax(-1)].add(1)

    def finish(table):
        (neither, false_alarm), (missed, hit) = table
        margins = table.sum(0).prod() * table.sum(1).prod()
        return (hit * neither - false_alarm * missed) / (margins + (margins == 0)) ** 0.5

    return fnn.metrics.Tally(table, finish)


class Patience:
    """Early stopping on a metric in which higher is better."""

    def __init__(self, metric, rows):
        self.metric, self.rows = metric, rows

    def before_steps(self, run: fnn.Run):
        run.require(self.metric, "stop on")
        if run.memory.setdefault("patience", {"best": -np.inf, "waited": 0})["waited"] >= self.rows:
            run.stop()

    def __call__(self, run: fnn.Run):
        memory, value = run.memory["patience"], run.metrics[self.metric]
        memory["waited"] = 0 if value > memory["best"] else memory["waited"] + 1
        memory["best"] = max(memory["best"], value)
        self.before_steps(run)
