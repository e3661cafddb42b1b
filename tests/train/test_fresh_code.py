"""A compiled step is reused exactly where nothing that it read has changed."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn import nn
from fnn.data import Batches
from fnn.train.loop import rereading
from tests.support import KEY, REGRESSION, Custom, compilations, normal
from tests.train.toys import ONES, climb, fit, iterate, line, weight

DATA = Batches(ONES, 4)
SCALE = 1.0


@dataclasses.dataclass
class Settings:
    scale: float = 1.0

    def __call__(self, model, x):
        return {"loss": self.scale * model(x)}


def through_an_object():
    settings = Settings()
    return settings, lambda scale: setattr(settings, "scale", scale)


def through_a_method():
    settings, change = through_an_object()
    return settings.__call__, change


def through_a_global():
    return lambda m, x: {"loss": SCALE * m(x)}, lambda scale: globals().update(SCALE=scale)


def through_an_array():
    table = np.ones(3000, "f4")
    return lambda m, x: {"loss": jnp.asarray(table)[1500] * m(x)}, lambda s: table.put(1500, s)


def through_a_derivative_and_a_scan():
    held = {}

    def objective(model, x):
        scaled = jax.custom_jvp(
            lambda y: jax.lax.scan(lambda y, _: (y * held[0], ()), y, None, 1)[0]
        )
        scaled.defjvp(lambda y, t: (scaled(y[0]), t[0] * held[0]))
        return {"loss": scaled(model(x))}

    return objective, lambda scale: held.update({0: scale})


def through_a_host_callback():
    held = {}

    def objective(model, x):
        read = lambda scale=held[0]: np.float32(scale)  # noqa: E731
        return {"loss": jax.pure_callback(read, jax.ShapeDtypeStruct((), "f4")) * model(x)}

    return objective, lambda scale: held.update({0: scale})


@pytest.mark.parametrize(
    "make",
    [
        through_an_object,
        through_a_method,
        through_a_global,
        through_an_array,
        through_a_derivative_and_a_scan,
        through_a_host_callback,
    ],
)
def test_a_change_between_calls_takes_effect(make):
    (objective, change), optimizer = make(), optax.sgd(1.0)
    for scale in 1.0, 1.0000001, 5.0:
        change(scale)
        state, history = fit(line(1.0), objective, optimizer, [ONES[:1]], validation=[ONES[:1]])
        scale = np.float32(scale)
        assert (history[0]["loss"], weight(state)) == (scale, 1 - scale)
        assert history[0]["val_loss"] == scale * (1 - scale)


def test_a_setting_of_a_model_or_an_optimizer_takes_effect():
    settings = type("Settings", (), {})()
    model = Custom(lambda m, x: m.line(x) * m.settings.scale, line=line(1.0), settings=settings)
    optimizer = optax.sgd(lambda _: settings.scale)
    for settings.scale in 1.0, 2.0:
        assert fnn.evaluate(model, climb, (model.init(KEY), {}), DATA) == {"loss": -settings.scale}
        assert weight(fit(line(), climb, optimizer, DATA)[0]) == 2 * settings.scale


def test_a_change_by_a_callback_takes_effect_or_is_said_to_be_late(monkeypatch):
    def train(*scales):
        objective, coming = Settings(), iter(scales)
        change = [lambda run: setattr(objective, "scale", next(coming))]
        options = {"epochs": len(scales), "validation": DATA, "callbacks": change}
        return fit(line(1.0), objective, optax.sgd(0.0), DATA, **options)[1]

    monkeypatch.setattr(rereading, "_FREE_SECONDS", 1e9)
    history = train(1, 2, 3, 4)
    assert history["loss"] == history["val_loss"] == [1, 1, 2, 3]
    monkeypatch.setattr(rereading, "_FREE_SECONDS", -1e9)
    with pytest.warns(UserWarning, match="between steps 2 and 6, a callback changed a setting"):
        train(1, 2, 2)


def test_an_unchanged_call_compiles_nothing_though_all_its_objects_are_new(tmp_path):
    def train(folder):
        image = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm(2), nn.ReLU(), nn.MaxPool2d(2))
        rows = Custom(lambda m, x: m.rnn(x.reshape(-1, 4, 2))[0][:, -1], rnn=nn.GRU(2, 4))
        policy = jax.checkpoint_policies.save_only_these_names("none")
        tower = nn.Repeat(
            nn.Remat(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), policy=policy), 2
        )
        model = nn.Sequential(image, rows, tower, nn.Dropout(0.5), nn.Linear(4, 1))
        optimizer = optax.inject_hyperparams(optax.sgd)(0.1)
        data = Batches((normal(4, 6, 6, 1), normal(4)), 4)
        fit(model, REGRESSION, optimizer, data, validation=data, checkpoints=tmp_path / folder)

    train("first")
    with compilations() as names:
        train("second")
    assert names == []


def test_a_step_that_prints_is_not_compiled_again_after_each_callback():
    seen = []

    def step(total, batch):
        jax.debug.callback(lambda x: seen.append(x.item()), total)
        return total + 1, {}

    with compilations() as names:
        iterate(step, 0, [ONES], epochs=3, callbacks=[lambda run: None])
    assert (seen, names.count("jit(step)")) == ([0, 1, 2], 1)


@pytest.mark.parametrize("data", [DATA, [*DATA]], ids=["resident", "streamed"])
def test_without_jit_the_step_itself_runs(data):
    calls = itertools.count()
    with jax.disable_jit():
        total, _ = iterate(lambda t, x: (t + float(x.sum()) + 0 * next(calls), {}), 0.0, data)
    assert total == 8
    assert next(calls) >= 2


@pytest.mark.parametrize("dtype", ["float64", "int64", "float32"])
def test_a_numpy_array_that_is_written_to_is_read_again(dtype):
    scales = np.ones(1, dtype)

    def step(total, batch):
        return total + (batch * scales).sum(), {}

    def double(run):
        scales[:] *= 2

    assert iterate(step, 0.0, [ONES])[0] == 8
    scales[:] = 10
    assert iterate(step, 0.0, [ONES])[0] == 80
    assert iterate(step, 0.0, [ONES], epochs=3, callbacks=[double])[0] == 80 + 160 + 320


def test_an_unchanged_call_with_a_placement_compiles_nothing():
    job = line(), climb, optax.sgd(1.0), [ONES]
    fit(*job, placement=fnn.parallel.data_parallel())
    with compilations() as compiled:
        fit(*job, placement=fnn.parallel.data_parallel())
    assert compiled == []
