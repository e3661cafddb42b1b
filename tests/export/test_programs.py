import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn import export, nn
from tests.support import (
    CLASSIFICATION,
    KEY,
    REGRESSION,
    ROOT,
    Custom,
    assert_close,
    assert_identical,
    blobs,
    normal,
    python,
    stateful_net,
)


def reloaded(program, tmp_path):
    program.save(tmp_path / "program")
    return export.load(tmp_path / "program")


@pytest.mark.slow
def test_the_frozen_cnn_runs_at_any_batch_in_a_fresh_process(tmp_path):
    model, images = fnn.models.LeNet(), normal(1000, 28, 28, 1)
    params = model.init(KEY)
    program = export.inference(model, params, images[:2])
    program.save(tmp_path / "cnn")
    np.save(tmp_path / "x.npy", images)
    code = """
import fnn, numpy
program, x = fnn.export.load("cnn"), numpy.load("x.npy")
fnn.save("y", [program(x[:n]) for n in (1, 7, 1000)])
"""
    python("-c", code, cwd=tmp_path)
    expected = jax.jit(model.apply)(params, images)
    assert_close(fnn.load(tmp_path / "y"), [expected[:n] for n in (1, 7, 1000)])
    exported = jax.export.deserialize(bytearray(program._functions["main"].code))
    assert (exported.platforms, exported.nr_devices) == (("cpu", "cuda", "tpu"), 1)
    assert len(program.text()) < 100_000


@pytest.mark.slow
def test_a_training_program_trains_elsewhere_to_the_weights_of_fit(tmp_path):
    def fit(epochs, **options):
        data = fnn.data.Batches((x, y), 20)
        return fnn.fit(
            model, REGRESSION, optimizer, data, epochs=epochs, seed=5, progress=False, **options
        )

    model, optimizer = nn.Linear(13, 1), optax.sgd(0.01, momentum=0.9)
    x, y = normal(50, 13), normal(50, 1)
    export.training(model, REGRESSION, optimizer, (x[:4], y[:4])).save(tmp_path / "program")
    fnn.save(tmp_path / "data", (x, y))
    fit(1, checkpoints=tmp_path / "run")
    code = """
import fnn
program, data = fnn.export.load("program"), fnn.data.Batches(fnn.load("data"), 20)
def train(state):
    for batch in [*data, *data]:
        state, metrics = program.main(state, batch)
    return state
fnn.save("fresh", train(program.startup(5)).params)
checkpoints = fnn.Checkpoints("run")
checkpoints.save(train(checkpoints.restore(program.startup(0))))
"""
    python("-c", code, cwd=tmp_path)
    assert_close(fnn.load(tmp_path / "fresh"), fit(2)[0].params)
    state, history = fit(4, checkpoints=tmp_path / "run")
    assert_close(state.params, fit(4)[0].params)
    assert history[-1] == pytest.approx(fit(4)[1][-1])


def test_a_program_steps_like_make_step_with_dropout_and_batch_norm(tmp_path):
    model, optimizer = stateful_net(), optax.sgd(0.1, momentum=0.9)
    program = reloaded(export.training(model, CLASSIFICATION, optimizer, blobs(2)), tmp_path)
    state = fnn.TrainState.create(model, optimizer, KEY)
    got, metrics = program.main(state, blobs(9))
    want, expected = jax.jit(fnn.make_step(model, CLASSIFICATION, optimizer))(state, blobs(9))
    assert_close((got.replace(key=None), metrics), (want.replace(key=None), expected))
    assert_identical(got.key, program.startup(0).key)


def test_without_an_optimizer_main_returns_gradients(tmp_path):
    x, y = normal(6, 2), normal(6)
    program = reloaded(export.training(nn.Linear(2, 1), REGRESSION, None, (x, y)), tmp_path)
    state = program.startup(0)
    grads, after, _ = program.main(state, (x, y))
    residual = x @ np.float64(state.params["weight"]) - y[:, None]
    assert_close(grads, {"weight": x.T @ residual / 3, "bias": residual.sum(0) / 3})
    assert_identical(after, state)


def test_freezing_from_checkpoints_is_evaluation_with_plain_or_averaged_weights(tmp_path):
    model, x = stateful_net(), blobs()[0]
    optimizer = fnn.optim.ema(optax.sgd(0.5), 0.5)
    state, _ = fnn.fit(
        model, CLASSIFICATION, optimizer, [blobs()] * 3, checkpoints=tmp_path, progress=False
    )
    for averaged, params in [(False, state.params), (True, fnn.optim.averaged(state.opt_state))]:
        program = export.inference(model, tmp_path, x, averaged=averaged)
        assert_close(program(x), fnn.predict(model, params, state.buffers, x))


def test_named_outputs_prune_everything_else(tmp_path):
    def forward(m, x, scale):
        hidden = m.body(x) * scale
        return {"mean": m.mean(hidden), "spread": jnp.exp(m.spread(hidden))}

    model = Custom(forward, body=nn.Linear(2, 3), mean=nn.Linear(3, 1), spread=nn.Linear(3, 1))
    params, x = model.init(KEY), normal(4, 2)
    program = reloaded(
        export.inference(model, params, (x, 1.0), outputs=["mean", "body"]), tmp_path
    )
    hidden = x @ params["body"]["weight"]
    assert_close(program(x, 2.0), {"body": hidden, "mean": 2 * hidden @ params["mean"]["weight"]})
    assert sorted(program.weights["params"]) == ["body", "mean"]
    assert "exponential" not in program.text()
    with pytest.raises(ValueError, match="Did you mean 'mean'"):
        export.inference(model, params, (x, 1.0), outputs=["maen"])


def test_a_program_holds_no_path_of_this_machine(tmp_path):
    model, before = (
        nn.Sequential(nn.Conv2d(1, 2, 2), nn.MaxPool2d(2)),
        jax.config.jax_traceback_in_locations_limit,
    )
    params, x = model.init(KEY), normal(32, 5, 5, 1)
    jax.jit(model.apply)(params, x)  # so that cached traces and lowerings exist
    objective = lambda m, b: {"loss": m(b)}  # noqa: E731
    for program in (
        export.inference(model, params, x),
        export.training(model, objective, optax.sgd(1), x),
    ):
        program.save(tmp_path / "program")
        content = (tmp_path / "program").read_bytes()
        assert not re.search(rb"\.py\b|site-packages|" + re.escape(bytes(ROOT)), content)
    assert jax.config.jax_traceback_in_locations_limit == before


def test_a_program_that_cannot_run_still_opens_and_says_what_to_do(tmp_path):
    model = nn.Linear(2, 1)
    program = export.inference(model, model.init(KEY), normal(1, 2))
    program._functions["main"] = dataclasses.replace(program._functions["main"], code=b"from 2040")
    opened = reloaded(program, tmp_path)
    assert_identical(opened.weights["params"], model.init(KEY))
    assert (opened.text(), opened.signature()) == (program.text(), program.signature())
    with pytest.raises(OSError, match="cannot run this program.*Export it again"):
        opened(normal(1, 2))


def test_wrong_arguments_and_wrong_files_are_named(tmp_path):
    model = nn.Linear(2, 1)
    program = export.inference(model, model.init(KEY), normal(1, 2))
    with pytest.raises(ValueError, match=r"inputs/0 should be float32\[5,2\], is float32\[5,3\]"):
        program(normal(5, 3))
    assert program(np.ones((5, 2), np.uint8)).shape == program(np.ones((5, 2))).shape == (5, 1)
    fnn.save(tmp_path / "weights", {})
    with pytest.raises(OSError, match="no program"):
        export.load(tmp_path / "weights")


def centring(x):
    return x if x.shape[0] == 1 else x - x.mean(0)


def test_a_program_that_takes_another_branch_than_its_model_is_caught():
    model = nn.Sequential(nn.Linear(3, 1), centring)
    params, x = model.init(KEY), normal(4, 3)
    for example in x[:1], jax.ShapeDtypeStruct((1, 3), "f4"):
        with pytest.raises(ValueError, match="differs from the model on the example.*batch size"):
            export.inference(model, params, example)
    with pytest.raises(ValueError, match="metrics/loss"):
        export.training(model, REGRESSION, optax.sgd(1), (x[:1], x[:1, 0]))
    with pytest.warns(UserWarning, match="on a batch of one"):
        export.inference(model, params, x)


def test_len_of_a_batch_gets_advice():
    with pytest.raises(ValueError, match=r"Write x.shape\[0\] in place of len\(x\)"):
        export.inference(nn.Sequential(lambda x: x.reshape(len(x), -1)), {}, normal(2, 3))


def test_a_failure_to_run_names_its_real_cause():
    program = export.inference(nn.Tanh(), {}, normal(1, 2))
    program._functions["main"].info["jax"] = "0.1"
    with pytest.raises(ValueError, match="VJP"):
        jax.grad(lambda x: program(x).sum())(normal(1, 2))
    with jax.enable_x64():
        wide = export.inference(nn.Tanh(), {}, np.ones((1, 2)))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        wide(np.ones((1, 2)))


def test_an_absent_onnx_file_is_absent_like_any_other(tmp_path):
    with pytest.raises(fnn.FileError, match="does not exist"):
        export.load(tmp_path / "absent.onnx")
