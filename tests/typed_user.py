"""A user's script, which CI checks with strict mypy and pyright against the installed wheel.

Each `type: ignore` marks a mistake that the checkers must find, since an unneeded one fails.
"""

# pyright: strict, reportUnnecessaryTypeIgnoreComment=true
# JAX's and optax's own types are partly unknown.
# pyright: reportUnknownMemberType=false, reportMissingTypeStubs=false
from typing import TYPE_CHECKING, Any, assert_type

import jax
import optax

import fnn


class Net(fnn.Module):
    def __init__(self, width: int) -> None:
        self.hidden = fnn.nn.Linear(13, width)
        self.norm = fnn.nn.BatchNorm(width)
        self.drop = fnn.nn.Dropout(0.1)
        self.weight = fnn.param((width, 1), fnn.init.Normal(0.0, 0.1))

    def __call__(self, x: jax.Array, *, gain: float = 1.0) -> jax.Array:
        return gain * self.features(x) @ self.weight

    def features(self, x: jax.Array) -> jax.Array:
        return self.drop(self.norm(self.hidden(x)))


def objective(model: Net, batch: tuple[jax.Array, jax.Array]) -> dict[str, jax.Array]:
    return {"loss": fnn.losses.squared_error(model(batch[0]), batch[1])}


def report(run: fnn.Run) -> None:
    print(run.step, run.metrics["loss"])


train, validation = fnn.data.split(fnn.data.housing()[0], 0.2)
model, x = Net(8), jax.numpy.asarray(validation[0])
data = fnn.data.Batches(train, 32, shuffle=True)
placement = fnn.parallel.data_parallel()
state, history = fnn.fit(
    model, objective, optax.adam(0.1), data, epochs=2, callbacks=[report], placement=placement
)
assert_type(history["loss"], list[float])
assert_type(fnn.evaluate(model, objective, state, data), dict[str, Any])
assert_type(fnn.predict(model, state.params, state.buffers, x, gain=2.0), jax.Array)
ctx = fnn.Context(train=False, buffers=state.buffers)
assert_type(model.run(state.params, ctx, x), tuple[jax.Array, fnn.Context])
assert_type(fnn.call(Net.features, model, state.params, ctx, x)[0], jax.Array)
fnn.export.inference(model, state.params, x, buffers=state.buffers).save("program.safetensors")

if TYPE_CHECKING:
    model.apply(state.params, x, gain="twice")  # type: ignore[arg-type]
    model.run(state.params, ctx)  # type: ignore[call-arg]
    fnn.Context()  # type: ignore[call-arg]
    print(fnn.modles)  # type: ignore[attr-defined]
