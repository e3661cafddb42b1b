"""Parameter groups, frozen copies, and norms in the history."""

import jax
import numpy as np
import optax
import pytest

import fnn
from fnn import nn
from fnn.core.paths import flatten
from tests.support import KEY, REGRESSION, assert_close, assert_identical, normal
from tests.train.toys import fit

BLOCK = nn.Sequential(fc=nn.Linear(3, 3), scale=nn.LayerNorm(3), bare=nn.RMSNorm(3, affine=False))
MODEL = nn.Sequential(blocks=nn.Repeat(BLOCK, 3), head=nn.Linear(3, 1))
BATCH = normal(6, 3), normal(6)
PARAMS = MODEL.init(KEY)
injected = optax.inject_hyperparams(optax.sgd)


def updated(optimizer, steps=2):
    def update(params, slots):
        updates, slots = optimizer.update(jax.tree.map(jax.numpy.cos, params), slots, params)
        return optax.apply_updates(params, updates), slots

    params, slots, update = PARAMS, optimizer.init(PARAMS), jax.jit(update)
    for _ in range(steps):
        params, slots = update(params, slots)
    return params, slots


def test_groups_do_what_optax_does_with_labels():
    inner = {
        "head": optax.adamw(0.1),
        "blocks": optax.chain(optax.clip_by_global_norm(1), optax.sgd(1, 0.9)),
    }
    ours = fnn.optim.groups({"head": inner["head"], ("**", "!head"): inner["blocks"]})
    theirs = optax.partition(inner, {"head": "head", "blocks": "blocks"})
    assert_close(updated(ours)[0], updated(theirs)[0])
    assert_close(updated(fnn.optim.freeze(ours, "head"))[0]["blocks"], updated(ours)[0]["blocks"])


@pytest.mark.parametrize(
    ("selectors", "message"),
    [
        (["head", "**/bias"], "head/bias is in two groups"),
        (["head"], "4 parameters are in no group"),
        (["heda", "blocks"], "matches no path"),
    ],
)
def test_each_parameter_is_in_exactly_one_group(selectors, message):
    with pytest.raises(fnn.ArgumentError, match=message):
        fnn.optim.groups(dict.fromkeys(selectors, optax.sgd(1))).init(PARAMS)


def test_each_groups_rate_is_in_the_history_and_can_be_set(tmp_path):
    def halve(run):
        slots = fnn.optim.set_learning_rate(run.state.opt_state, 0.125, group="head")
        run.state = run.state.replace(opt_state=slots)

    groups = {
        "head": injected(0.25),
        "blocks/fc": injected(lambda step: step / 8),
        "blocks/scale": optax.sgd(0.1),
    }
    options = {"callbacks": [halve], "checkpoints": tmp_path}
    fit(MODEL, REGRESSION, fnn.optim.groups(groups), [BATCH], epochs=2, **options)
    reordered = fnn.optim.groups(dict(reversed(groups.items())))
    history = fit(MODEL, REGRESSION, reordered, [BATCH], epochs=3, **options)[1]
    assert history["learning_rate/head"] == [0.25, 0.125, 0.125]
    assert history["learning_rate/blocks/fc"] == [0, 0.125, 0.25]
    assert len(history[0]) == 5


def test_paths_of_leaves_norms_and_biases_out_of_decay():
    assert fnn.paths_of(MODEL, nn.Linear) == ["blocks/fc", "head"]
    assert (fnn.paths_of(MODEL, nn.Conv2d), fnn.paths_of(nn.Remat(BLOCK), nn.Sequential)) == (
        [],
        ["**"],
    )
    selector = ["!**/bias", *fnn.paths_of(MODEL, nn.LayerNorm, nn.RMSNorm, negated=True)]
    chosen = [path for path, yes in flatten(fnn.select(PARAMS, selector)).items() if yes]
    assert chosen == ["blocks/fc/weight", "head/weight"]
    odd = nn.Sequential(**{"a[0]": nn.Linear(1, 1, bias=False), "a0": nn.LayerNorm(1, bias=False)})
    assert flatten(fnn.select(odd.init(KEY), fnn.paths_of(odd, nn.Linear))) == {
        "a0/weight": False,
        "a[0]/weight": True,
    }


def test_frozen_copies_keep_every_bit_and_the_rest_train_as_if_alone():
    inner = optax.adamw(0.1, weight_decay=0.5)
    params, slots = updated(fnn.optim.freeze_copies(MODEL, inner, "blocks", [0, -1]))
    free = updated(inner)[0]

    def copies(tree, rows):
        return jax.tree.map(lambda x: np.asarray(x)[rows], tree["blocks"])

    assert_identical(copies(params, [0, 2]), copies(PARAMS, [0, 2]))
    assert_close((copies(params, 1), params["head"]), (copies(free, 1), free["head"]))
    assert slots[0].mu["blocks"]["fc"]["weight"].shape == (1, 3, 3)
    for selector, numbers, message in [
        ("head", [0], "in no Repeat"),
        ("blocks", [3], "none numbered 3"),
    ]:
        with pytest.raises(fnn.ArgumentError, match=message):
            fnn.optim.freeze_copies(MODEL, inner, selector, numbers)


def test_norms_are_those_of_the_trained_parameters():
    optimizer = fnn.optim.freeze(optax.chain(optax.clip(0.01), optax.sgd(0.5)), "head/bias")
    state, (row,) = fit(MODEL, REGRESSION, optimizer, [BATCH], report_norms="*")
    grads = jax.grad(lambda p: ((MODEL.apply(p, BATCH[0])[:, 0] - BATCH[1]) ** 2).mean())(PARAMS)
    moves = jax.tree.map(lambda g: 0.5 * np.clip(g, -0.01, 0.01), grads)
    expected = {}
    for kind, tree in {"grad_norm": grads, "update_norm": moves, "param_norm": PARAMS}.items():
        head, blocks = [tree["head"]["weight"]], jax.tree.leaves(tree["blocks"])
        parts = {"": head + blocks, "/head": head, "/blocks": blocks}
        parts |= {f"/blocks/{i}": [x[i] for x in blocks] for i in range(3)}
        expected |= {kind + n: np.linalg.norm(np.concatenate(xs, None)) for n, xs in parts.items()}
    assert {name: x for name, x in row.items() if "norm" in name} == pytest.approx(expected, 1e-4)
    overall = jax.eval_shape(
        fnn.make_step(MODEL, REGRESSION, optimizer, report_norms=True), state, BATCH
    )
    assert {*overall[1]} == {"loss", "grad_norm", "update_norm", "param_norm"}


def test_norms_are_by_copy_only_in_a_repeat_and_show_an_explosion():
    body = nn.Sequential(*(nn.Repeat(nn.Linear(3, 3), 2) for _ in range(2)))
    model = nn.Sequential(body=body, head=nn.Linear(3, 1))
    batch = 1e11 * BATCH[0], BATCH[1]
    state, (row,) = fit(model, REGRESSION, optax.sgd(0.0), [batch], report_norms="*")
    assert "param_norm/body/0" not in row
    grads = flatten(fnn.compute_gradients(model, REGRESSION, state, batch)[0])
    expected = np.sqrt(sum((np.float64(x) ** 2).sum() for x in grads.values()))
    assert row["grad_norm"] == pytest.approx(expected, 1e-5) and expected > 1e20


def test_a_plateau_between_groups_is_in_the_history():
    plateau = optax.contrib.reduce_on_plateau(0.5, patience=1, atol=1e3, rtol=0.0)
    inner = fnn.optim.groups({"head/weight": injected(0.01), "head/bias": injected(0.01)})
    chained = optax.chain(inner, fnn.optim.on_validation(plateau))
    optimizer = fnn.optim.groups({"blocks": injected(0.01), "head": chained})
    options = {"epochs": 4, "validation": [BATCH], "report_norms": "head"}
    row = fit(MODEL, REGRESSION, optimizer, [BATCH], **options)[1][-1]
    used = row["update_norm/head"] / row["grad_norm/head"]
    assert row["learning_rate/head/head/bias"] == pytest.approx(used, 1e-3) and used < 0.006


def test_what_cannot_be_nested_says_so():
    inner = fnn.optim.freeze_copies(MODEL, optax.sgd(0.1), "blocks", [2])
    with pytest.raises(fnn.ArgumentError, match="one freeze_copies"):
        fnn.optim.freeze_copies(MODEL, inner, "blocks", [0]).init(PARAMS)
    with pytest.raises(fnn.ArgumentError, match="ema outside"):
        fnn.optim.groups({"**": fnn.optim.ema(optax.sgd(0.1), 0.9)}).init(PARAMS)


def test_naming_a_group_where_there_are_none_says_so():
    with pytest.raises(fnn.ArgumentError, match="has no groups"):
        fnn.optim.get_learning_rate(injected(0.1).init({}), group="head")
