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
    with pytest.raises(ValueError, match="nearest are 'layers/2'"):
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
