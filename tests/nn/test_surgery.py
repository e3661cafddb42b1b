import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn import nn
from tests.support import (
    CLASSIFICATION,
    KEY,
    Custom,
    assert_close,
    assert_identical,
    blobs,
    compilations,
    normal,
    stateful_net,
    training,
)


def train(model, optimizer, **given):
    state = fnn.TrainState.create(model, optimizer, KEY, **given)
    return state, fnn.fit(
        model, CLASSIFICATION, optimizer, [blobs()] * 5, state=state, progress=False
    )[0]


def test_replace_makes_a_copy_and_gives_each_place_its_own_weights():
    model = fnn.models.MLP([4, 4, 4, 2])
    changed = fnn.replace(model, "layers/[01]", nn.Linear(4, 4, bias=False))
    assert model == fnn.models.MLP([4, 4, 4, 2])
    assert [sorted(layer) for layer in changed.init(KEY)["layers"].values()] == [["weight"]] * 2 + [
        ["bias", "weight"]
    ]
    with pytest.raises(ValueError, match="Did you mean 'layers/"):
        fnn.replace(model, "layer/2", nn.Identity())


def test_a_held_backbone_keeps_its_statistics_and_drops_nothing():
    model = fnn.evaluating(nn.Sequential(body=stateful_net(), head=nn.BatchNorm(3)), "body")
    assert (
        pickle.loads(pickle.dumps(model))
        == model
        != nn.Sequential(body=stateful_net(), head=nn.BatchNorm(3))
    )
    before, after = train(model, optax.sgd(0.1))
    assert_identical(after.buffers["body"], before.buffers["body"])
    assert after.buffers["head"]["mean"].any()
    model.run(
        after.params, fnn.Context(train=True, buffers=after.buffers), blobs()[0]
    )  # needs no key


def test_holding_reaches_into_wrappers_and_honours_exceptions():
    model = nn.Repeat(
        nn.Sequential(a=nn.BatchNorm(4), b=nn.Sequential(c=nn.BatchNorm(4), d=nn.BatchNorm(4))), 2
    )
    held = fnn.evaluating(model, ["**", "!b/d"])
    _, ctx = held.run(model.init(KEY), training(held), normal(8, 4))
    moved = [bool(leaf["mean"].any()) for leaf in (ctx.buffers["a"], *ctx.buffers["b"].values())]
    assert moved == [False, False, True]


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: nn.Repeat(m, 2)], ids=["plain", "repeat"])
def test_lora_keeps_paths_trains_only_its_own_weights_and_merges(wrap):
    base = nn.Sequential(
        body=wrap(nn.Sequential(fc=nn.Linear(4, 4), act=nn.Tanh())), out=nn.Linear(4, 3)
    )
    params, x = base.init(KEY), blobs()[0]
    model, adapted = fnn.add_lora(base, params, "body", KEY, rank=2, alpha=6)
    assert_close(model.apply(adapted, x), base.apply(params, x))
    _, after = train(model, fnn.optim.freeze(optax.adamw(0.05), "!**/lora_*"), params=adapted)
    fc = after.params["body"]["fc"]
    assert_identical(fnn.transfer(after.params, params)[0], params)
    assert fc["lora_b"].all()
    merged_model, merged = fnn.merge_lora(model, after.params)
    assert merged_model == base
    assert_close(merged["body"]["fc"]["weight"], fc["weight"] + 3 * fc["lora_a"] @ fc["lora_b"])
    assert_close(base.apply(merged, x), model.apply(after.params, x))


def test_capture_works_under_jit_and_grad_and_inside_wrappers():
    model = Custom(
        lambda m, x: m.act(m.act(m.tower(x))),
        tower=nn.Repeat(nn.Remat(nn.Sequential(fc=nn.Linear(4, 4), act=nn.Tanh())), 2),
        act=nn.Tanh(),
    )
    params, x, tapped = model.init(KEY), normal(3, 4), fnn.capture(model, ["tower/fc", "act"])
    y, seen = jax.jit(tapped.apply)(params, x)
    first, second = np.float64(params["tower"]["fc"]["weight"])
    inner = np.stack([x @ first, np.tanh(x @ first) @ second])
    assert_close(seen, {"tower/fc": inner, "act": [np.tanh(np.tanh(inner[1])), y]})
    assert_close(
        jax.grad(lambda x: tapped.apply(params, x)[1]["tower/fc"][0].sum())(x[0]), first.sum(1)
    )


def test_capture_keeps_masks_and_says_what_it_cannot_see():
    model = stateful_net()
    (y, _), ctx = fnn.capture(model, "drop").run(model.init(KEY), training(model), blobs()[0])
    assert_identical((y, ctx), model.run(model.init(KEY), training(model), blobs()[0]))
    hidden = Custom(lambda m, x: jax.vmap(m.a)(x), a=nn.Tanh(), b=nn.Tanh())
    for path, message in [("a", "inside a JAX transform"), ("b", "was not called")]:
        with pytest.raises(RuntimeError, match=message):
            fnn.capture(hidden, path).apply({}, jnp.ones(2))


def test_part_of_a_checkpoint_loads_under_a_prefix_with_a_report(tmp_path):
    old = fnn.TrainState.create(stateful_net(), optax.sgd(1), jax.random.key(1))
    (checkpoints := fnn.Checkpoints(tmp_path)).save(old)
    body = fnn.replace(
        fnn.replace(stateful_net(), "out", nn.Linear(8, 5, bias=False)),
        "act",
        nn.Linear(8, 8, bias=False),
    )
    like = nn.Sequential(body=body).init(KEY)
    params, report = fnn.transfer(
        checkpoints, like, take="params", under="body", only="!**/norm/bias"
    )
    assert_identical(params["body"]["hidden"], old.params["hidden"])
    assert_identical(params["body"]["out"], like["body"]["out"])
    assert (report.loaded, report.unused) == (
        ["body/hidden/weight", "body/norm/weight"],
        ["params/out/bias"],
    )
    assert report.skipped == {
        "body/act/weight": "not in the source",
        "body/norm/bias": "not selected",
        "body/out/weight": "it is float32[8,5], and the source has float32[8,3]",
    }
    with pytest.raises(ValueError, match="nothing in the source fits.*take="):
        fnn.transfer(checkpoints, like)


def test_a_summary_computes_nothing_and_escapes_names():
    huge = nn.Repeat(nn.Sequential(fc=nn.Linear(10**6, 10**6), norm=nn.BatchNorm(10**6)), 3)
    model = Custom(lambda m, x: m.parts["<b>\x1b"](x), parts={"<b>\x1b": huge})
    with compilations() as compiled:
        summary = fnn.summary(model, jax.ShapeDtypeStruct((2, 10**6), "f4"))
    assert (summary.parameters, summary.buffers, compiled) == (
        3 * 10**12 + 9 * 10**6,
        6 * 10**6,
        [],
    )
    assert summary.rows[1][1:3] == ("Repeat of Sequential", "float32[2,1000000]")
    assert "&lt;b&gt;" in summary._repr_html_()
    assert "<b>" not in summary._repr_html_()
    assert "\x1b" not in str(summary)


def test_lora_reaches_the_weights_inside_a_recurrent_scan():
    base, x = nn.LSTM(2, 3), normal(2, 4, 2)
    model, params = fnn.add_lora(base, base.init(KEY), "**", KEY, rank=1)
    params = jax.tree.map(lambda p: p + 0.1, params)
    assert_close(model.apply(params, x), base.apply(fnn.merge_lora(model, params)[1], x))


class Zoneout(nn.LSTMCell):
    """Its own formula, and its own first state."""

    def __call__(self, x, state=None):
        state = (jnp.ones((len(x), 3)),) * 2 if state is None else state
        _, (h, c) = super().__call__(x, state)
        return 2 * h, ((h + state[0]) / 2, c)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "change",
    [
        lambda cell: Zoneout(2, 3),
        nn.Remat,
        lambda cell: nn.GRUCell(2, 3),
        lambda cell: fnn.replace(cell, "hidden", lambda fc: nn.Sequential(fc, nn.Tanh())),
        lambda cell: fnn.with_precision(cell, "hidden", compute="bfloat16"),
    ],
)
def test_a_replaced_cell_is_the_one_that_runs(change):
    model = fnn.replace(nn.LSTM(2, 3, bidirectional=True), "*", change)
    params, x, lengths = model.init(KEY), normal(3, 4, 2), np.array([4, 1, 3])
    want, lasts = np.zeros((3, 4, 2, 3)), []
    for side, name in enumerate(["forward", "backward"]):
        step, states = jax.jit(getattr(model, name).apply), []
        for row, length in enumerate(lengths):
            state = None
            for t in range(length)[:: 1 - 2 * side]:
                want[row : row + 1, t, side], state = step(params[name], x[row, t][None], state)
            states.append(state)
        lasts.append(jax.tree.map(lambda *rows: np.concatenate(rows), *states))
    got = jax.jit(model.apply)(params, x, lengths=lengths)
    assert_close(got, (want.reshape(3, 4, 6), tuple(lasts)))


def test_a_cell_draws_anew_at_each_step():
    cell = Custom(lambda m, x, state: (m.drop(x), x), drop=nn.Dropout(0.5))
    model = fnn.replace(nn.GRU(64, 64), "forward", cell)
    (outputs, _), _ = model.run({}, training(model), jnp.ones((1, 4, 64)))
    assert len(np.unique(outputs[0], axis=0)) == 4


def test_decoding_past_an_overridden_call_warns():
    class Doubled(nn.TransformerBlock):
        def __call__(self, x):
            return 2 * super().__call__(x)

    model = fnn.models.GPT2(5, context=4, width=2, depth=1, heads=1)
    model = fnn.replace(model, "blocks/0", Doubled(2, 1, causal=True))
    with pytest.warns(UserWarning, match="Doubled overrides __call__ and not decode"):
        fnn.models.generate(model, model.init(KEY), [[1]], 2)


def test_the_weight_of_an_adapted_layer_is_the_adapted_weight():
    tied = Custom(lambda m, x: jnp.tanh(m.fc(x)) @ m.fc.weight.T, fc=nn.Linear(4, 2, bias=False))
    model, params = fnn.add_lora(tied, tied.init(KEY), "fc", KEY, rank=2, alpha=4)
    params, x = jax.tree.map(lambda leaf: leaf + 0.1, params), normal(3, 4)
    fc = jax.tree.map(np.float64, params["fc"])
    weight = fc["weight"] + 2 * fc["lora_a"] @ fc["lora_b"]
    assert_close(model.apply(params, x), np.tanh(x @ weight) @ weight.T)
    assert pickle.loads(pickle.dumps(model.fc)) == model.fc


def test_capture_gives_nested_paths():
    model = nn.Sequential(b=nn.Sequential(up=nn.Linear(2, 2), rnn=nn.GRU(2, 2)))

    def seen(selector):
        return {*fnn.capture(model, selector).apply(model.init(KEY), normal(1, 3, 2))[1]}

    assert (seen("b"), seen(["b", "b/up"])) == ({"b"}, {"b", "b/up"})
    assert seen("**") == {"b", "b/up", "b/rnn", "b/rnn/forward", "b/rnn/forward/input"}
    with pytest.raises(RuntimeError, match="hidden, which was not called"):
        seen(["b", "b/rnn/forward/hidden"])


def scaling(factor):
    return nn.Linear(1, 1, bias=False, weight_init=fnn.init.Constant(factor))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            nn.Repeat(nn.Sequential(innocent=scaling(1), guilty=scaling(1e15)), 4),
            r"output of guilty \(Linear\) in copy 2 ",
        ),
        (nn.Repeat(nn.Remat(nn.Repeat(scaling(1e8), 3)), 2), "output of Linear in copy 1, 1 "),
        (
            nn.Repeat(nn.Sequential(a=scaling(1), root=jnp.sqrt, b=scaling(0)), 3),
            "gradient of a/weight in copy 2 ",
        ),
    ],
)
def test_divergence_inside_repeat_names_the_layer_and_the_copy(model, message):
    with pytest.raises(fnn.Diverged, match=message):
        fnn.fit(model, lambda m, x: {"loss": m(x)}, optax.sgd(1), [np.ones((2, 1))], progress=False)


def test_a_held_mode_and_a_policy_are_shown_and_are_no_attributes():
    model = fnn.with_precision(fnn.evaluating(stateful_net(), "norm"), compute="bfloat16")
    for text in repr(model), str(fnn.summary(model)):
        assert "Sequential[compute=bfloat16]" in text
        assert "BatchNorm[evaluating]" in text
    assert vars(model.norm).keys() == vars(nn.BatchNorm(8)).keys()


def test_a_pickle_has_the_settings_where_the_first_release_had_them():
    held = nn.Dropout.__new__(nn.Dropout)
    held.__setstate__({"rate": 0.5, "_fnn_evaluating": True})
    assert held == fnn.evaluating(nn.Dropout(0.5))


def test_any_keyword_is_free_for_a_users_layer():
    names = "cls self module model params ctx key fn layer name args kwargs buffers train"
    keywords = dict.fromkeys(names.split(), 1)

    class Counting(fnn.Module):
        def __init__(self, /, **given):
            self.count = len(given)

        def __call__(self, x, /, **given):
            return x + self.count + len(given)

    layer = Counting(**keywords)
    for model in layer, nn.Remat(layer), nn.Repeat(layer, 1):
        assert model.apply({}, jnp.zeros(()), **keywords) == 28
        assert fnn.summary(model, jnp.zeros(()), **keywords).parameters == 0


def test_an_empty_selector_and_a_replacement_that_is_no_layer_are_explained():
    model = nn.Sequential(fc=nn.Linear(1, 1))
    with pytest.raises(fnn.ArgumentError, match="no layer of those classes"):
        fnn.evaluating(model, fnn.paths_of(model, nn.BatchNorm))
    with pytest.raises(fnn.ArgumentError, match="a function that makes one; got 3"):
        fnn.replace(model, "fc", 3)
