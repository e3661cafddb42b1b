"""What both kinds of export do with sizes that vary."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn import export, nn
from tests.support import KEY, REGRESSION, assert_close, normal

BOTH = pytest.mark.parametrize("kind", [export.inference, export.onnx])
PLACES = normal(6, 2)


@BOTH
@pytest.mark.parametrize("length", [3, 6])
def test_an_export_keeps_its_models_limits(kind, length):
    model = nn.Sequential(lambda x: x + jnp.asarray(PLACES)[: x.shape[1]], nn.MaxPool1d(2))
    exported = kind(model, {}, normal(2, length, 2), free_axes={1: "time"})
    x = normal(5, 6, 2)
    for n in 2, 6:
        assert_close(exported(x[:, :n]), (x + PLACES)[:, :n].reshape(5, -1, 2, 2).max(2))
    for n in 1, 7:
        with pytest.raises(ValueError, match=f"time from 2 to 6; got {n}"):
            exported(normal(5, n, 2))


@BOTH
def test_sizes_that_take_another_path_are_refused_with_a_warning(kind):
    model = nn.Sequential(lambda x: x if x.shape[1] > 4 else -x)
    with pytest.warns(UserWarning, match="another path where t is 4.*only t of at least 5"):
        exported = kind(model, {}, normal(1, 6), free_axes={1: "t"})
    with pytest.raises(ValueError, match="at least 5"):
        exported(normal(1, 4))
    with pytest.raises(ValueError, match="differs from the model on batch 1, t 1"):
        kind(nn.Sequential(lambda x: x + (x.shape[1] == 1)), {}, normal(1, 6), free_axes={1: "t"})


@BOTH
def test_a_branch_on_a_remainder_is_caught(kind):
    def padded_mean(x):
        return (jnp.pad(x, [(0, 0), (0, 4 - x.shape[1] % 4)]) if x.shape[1] % 4 else x).mean(1)

    with pytest.raises(ValueError, match="differs from the model on batch 2, t 4"):
        kind(nn.Sequential(padded_mean), {}, normal(2, 9), free_axes={1: "t"})


@pytest.mark.slow
def test_a_language_models_objective_takes_any_length():
    def objective(model, tokens):
        return {"loss": fnn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])}

    model, tokens = (
        fnn.models.GPT2(9, context=8, width=4, depth=1, heads=2),
        np.eye(3, 7, dtype=int),
    )
    program = export.training(model, objective, optax.sgd(0.1), tokens[:, :4], free_axes={1: "t"})
    state = program.startup(0)
    expected = objective(lambda x: model.apply(state.params, x), tokens)["loss"].mean()
    assert_close(program.main(state, tokens)[1]["loss"], expected)


@BOTH
def test_an_axis_can_be_a_multiple(kind):
    model = nn.Sequential(lambda x: x + nn.Upsample(4)(nn.AvgPool1d(4)(x)))
    with pytest.raises(ValueError, match=r"not every size of 'batch' and 'n'.*'8\*n'"):
        kind(model, {}, normal(1, 8, 1), free_axes={1: "n"})
    exported, x = kind(model, {}, normal(1, 8, 1), free_axes={1: "4 * n"}), normal(2, 12, 1)
    assert_close(exported(x), x + x.reshape(2, 3, 4, 1).mean(2).repeat(4, 1))
    with pytest.raises(ValueError, match=r"must be 4\*n"):
        exported(x[:, :10])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"free_axes": [1]}, "free_axes is like"),
        ({"free_axes": {2: "t"}}, "no axis 2"),
        ({"free_axes": {-1: "t"}}, "no axis -1"),
        ({"free_axes": {1: "my time"}}, "like 'time'"),
        ({"free_axes": {1: "max"}}, "like 'time'"),
        ({"free_axes": {1: "2*t"}}, r"size 3, which is no 2\*t"),
        ({"free_axes": {"y": {1: "t"}}}, "none of the inputs, .'x'"),
        ({"free_axes": {1: "t"}}, "not every size"),
        ({"method": "encode"}, "no method 'encode'"),
        ({"keywords": {"causal": True}}, "pass method=lambda"),
    ],
)
def test_wrong_options_are_named(options, message):
    model = nn.Linear(3, 1)
    with pytest.raises(fnn.Error, match=message):
        export.inference(model, model.init(KEY), normal(2, 3), **options)


def test_a_saved_program_takes_keywords_lengths_and_a_function_of_the_model(tmp_path):
    model, lengths = nn.GRU(2, 3), np.array([4, 1, 7])
    params, x = model.init(KEY), normal(3, 7, 2)
    export.inference(
        model,
        params,
        x[:2, :4],
        method=lambda gru, series, *, lengths: gru(series, lengths=lengths)[1],
        keywords={"lengths": lengths[:2]},
        free_axes={"series": {1: "time"}},
    ).save(tmp_path / "program")
    program = export.load(tmp_path / "program")
    assert_close(program(x, lengths=lengths), model.apply(params, x, lengths=lengths)[1])
    with pytest.raises(ValueError, match="missing: keywords/lengths"):
        program(x)


@pytest.mark.thorough
def test_a_training_program_steps_on_any_length():
    model = nn.Sequential(
        nn.Conv1d(2, 3, 3, stride=2, padding="SAME"),
        nn.MaxPool1d(2),
        nn.GlobalAvgPool(),
        nn.Linear(3, 1),
    )
    optimizer, batch = optax.sgd(0.1), (normal(3, 11, 2), normal(3))
    example = batch[0][:, :6], batch[1]
    program = export.training(model, REGRESSION, optimizer, example, free_axes={1: "time"})
    state = fnn.TrainState.create(model, optimizer, KEY)
    expected = jax.jit(fnn.make_step(model, REGRESSION, optimizer))(state, batch)[0]
    assert_close(program.main(state, batch)[0].params, expected.params)
