"""Each transformation of optax in the step, against optax alone."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import fnn
from fnn import nn
from fnn.data import Batches
from tests.support import KEY, REGRESSION, Custom, assert_close, assert_identical, normal
from tests.train.toys import ONES, climb, fit, line, weight

MODEL, BATCH, SGD = nn.Linear(3, 2), (normal(4, 3), normal(4, 2)), optax.sgd(0.1)
ASCENT = optax.chain(contrib.normalize(), optax.sgd(0.01))
HALVES = {"weight": True, "bias": False}
# The arguments of the transformations that need some, by name. Any other one gets 0.1.
ARGUMENTS = {
    **dict.fromkeys(["inner", "optimizer", "base_optimizer", "fast_optimizer", "tx", "opt"], SGD),
    **dict.fromkeys(["max_consecutive_errors", "sync_period", "every_k_schedule"], 2),
    **dict.fromkeys(["mask", "freeze_mask", "param_labels"], HALVES),
    "adv_optimizer": ASCENT,
    "transforms": {True: SGD, False: optax.adam(0.1)},
    "should_transform_fn": lambda step: step % 2 == 0,
    "step_size_fn": optax.constant_schedule(0.1),
    "f": lambda grads, params: grads,
    "max_backtracking_steps": 3,
    "max_linesearch_steps": 3,
    "measure_name": "norm",
    "measure": optax.tree.norm,
    "key": 0,
}
OTHERS = {
    "chain": lambda: optax.chain(optax.clip(1.0), contrib.sam(SGD, ASCENT)),
    "named_chain": lambda: optax.named_chain(("clip", optax.clip(1.0)), ("sgd", SGD)),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.1),
    "scale_by_muon": lambda: optax.masked(
        contrib.scale_by_muon(
            weight_dimension_numbers=lambda params: jax.tree.map(
                lambda _: contrib.MuonDimensionNumbers(), params
            )
        ),
        HALVES,
    ),
    "measure_with_ema": lambda: optax.monitor(
        {"norm": optax.measure_with_ema(optax.tree.norm, 0.9)}
    ),
    "MultiSteps_with_value": lambda: optax.MultiSteps(optax.polyak_sgd(0.1), 2),
    "opaque_sam": lambda: contrib.sam(SGD, ASCENT, opaque_mode=True),
}
NEED_ITERATE = {"lookahead", "dpsgd", "differentially_private_aggregate"}


def makers():
    found = {"MultiSteps": optax.MultiSteps, "dog": contrib.dog, "dowg": contrib.dowg}
    found["hutchinson"] = contrib.hutchinson_estimator_diag_hessian
    for name, maker in (vars(optax) | vars(contrib)).items():
        returned = str(getattr(maker, "__annotations__", {}).get("return"))
        outdated = name.startswith("_") or name in (
            "inject_stateful_hyperparams",
            "optimistic_adam",
        )
        if inspect.isfunction(maker) and "Transformation" in returned and not outdated:
            found[name] = maker
    return found | OTHERS


def build(maker):
    parameters = inspect.signature(maker).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty or p.name == "key"]
    return maker(**{name: ARGUMENTS.get(name, 0.1) for name in needed})


def loss(params):
    return ((BATCH[0] @ params["weight"] + params["bias"] - BATCH[1]) ** 2).mean()


def by_hand(name, optimizer):
    def step(params, slots):
        value, grads = jax.value_and_grad(loss)(params)
        extra = {"value": value, "grad": grads, "value_fn": loss}
        if name in ("sam", "opaque_sam", "chain"):
            extra = {"grad_fn": lambda params, _: jax.grad(loss)(params)}
        elif name in ("sophia", "hutchinson"):
            extra = {"obj_fn": loss}
        update = (
            optimizer if "MultiSteps" in name else optax.with_extra_args_support(optimizer)
        ).update
        updates, slots = update(grads, slots, params, **extra)
        return optax.apply_updates(params, updates), slots

    step, params = jax.jit(step), MODEL.init(KEY)
    carry = params, optimizer.init(params)
    for _ in range(3):
        carry = step(*carry)
    return carry[0]


QUICK = {
    "sam",
    "opaque_sam",
    "chain",
    "sophia",
    "MultiSteps_with_value",
    "measure_with_ema",
    *NEED_ITERATE,
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in makers()]
)
@pytest.mark.thorough
def test_each_transformation_works_in_fit_or_points_to_iterate(name):
    optimizer = build(makers()[name])
    job = MODEL, REGRESSION, optimizer, Batches(BATCH, 4)
    if name in NEED_ITERATE:
        with pytest.raises(ValueError, match="fnn.iterate"):
            fit(*job)
    else:
        assert_close(fit(*job, epochs=3)[0].params, by_hand(name, optimizer), 1e-4)


@pytest.mark.parametrize("name", ["opaque_sam", "sophia"])
def test_the_functions_that_an_optimizer_is_handed_respect_freezing(name):
    optimizer = build(makers()[name])
    frozen, _ = fit(MODEL, REGRESSION, fnn.optim.freeze(optimizer, "bias"), [BATCH] * 3)
    alone, _ = fit(nn.Linear(3, 2, bias=False), REGRESSION, optimizer, [BATCH] * 3)
    assert_close(frozen.params, alone.params | {"bias": np.zeros(2)})


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.apply_if_finite(optax.sgd(1.0), 3),
        optax.chain(optax.zero_nans(), optax.sgd(1.0)),
        optax.MultiSteps(optax.sgd(1.0), 1, should_skip_update_fn=optax.skip_not_finite),
    ],
)
def test_an_optimizer_may_pass_over_a_bad_batch_and_the_buffers_do_too(optimizer):
    model = Custom(lambda m, x: m.line(x) + 0 * m.norm(x), line=line(), norm=nn.BatchNorm(1))
    data = [ONES] * 5 + [np.nan * ONES] + [ONES] * 4
    state, history = fit(model, climb, optimizer, data)
    clean, _ = fit(model, climb, optimizer, [ONES] * 9)
    assert_identical((state.params, state.buffers), (clean.params, clean.buffers))
    assert history == [{"epoch": 1, "step": 10, "loss": -4, "nonfinite_steps": 1}]


def test_an_optimizer_that_gives_up_on_bad_batches_diverges():
    with pytest.raises(fnn.Diverged, match="step 3"):
        fit(line(), climb, optax.apply_if_finite(SGD, 2), [ONES] + [np.nan * ONES] * 5)


def test_a_plateau_follows_the_validation_and_the_history_shows_the_rate(tmp_path):
    plateau = contrib.reduce_on_plateau(0.5, patience=2)
    rate = optax.inject_hyperparams(optax.sgd)(1.0)
    job = line(), climb, optax.chain(rate, fnn.optim.on_validation(plateau)), Batches(ONES, 2)
    for epochs in 3, 6:  # on this validation, the loss only ever rises
        state, history = fit(*job, epochs=epochs, validation=[-ONES], checkpoints=tmp_path)
    assert history["learning_rate"] == history["plateau_scale"] == [1, 1, 1, 0.5, 0.5, 0.25]
    assert weight(state) == 4 * 4.25
    with pytest.raises(ValueError, match="cannot follow 'val_loss'"):
        fit(*job)
    with pytest.warns(UserWarning, match="follows the loss of each minibatch"):
        fit(line(), climb, optax.chain(rate, plateau), [ONES], validation=[ONES])


@pytest.mark.thorough
@pytest.mark.parametrize("make", [contrib.muon, optax.lamb, lambda _: optax.lbfgs()])
def test_per_copy_equals_the_layers_written_out(make):
    stacked = nn.Sequential(tower=nn.Repeat(nn.Linear(3, 3), 2), out=MODEL)
    written = nn.Sequential(tower=nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), out=MODEL)

    def apart(params):
        copies = {str(i): jax.tree.map(lambda x, i=i: x[i], params["tower"]) for i in range(2)}
        return params | {"tower": copies}

    start = fnn.TrainState.create(written, make(0.1), KEY, params=apart(stacked.init(KEY)))
    expected, _ = fit(written, REGRESSION, make(0.1), [BATCH] * 2, state=start)
    state, _ = fit(stacked, REGRESSION, fnn.optim.per_copy(stacked, make(0.1)), [BATCH] * 2)
    assert_close(apart(state.params), expected.params, 1e-4)


@pytest.mark.parametrize("bias", [True, False])
def test_muon_on_whole_stacks_is_warned_of_unless_it_is_told_the_axes(bias):
    def create(optimizer):
        return jax.eval_shape(lambda: fnn.TrainState.create(model, optimizer, KEY))

    def axes(params):
        stack = contrib.MuonDimensionNumbers(1, 2)
        return jax.tree.map(lambda x: stack if jnp.ndim(x) == 3 else None, params)

    model = nn.Repeat(nn.Linear(3, 3, bias=bias), 2)
    for optimizer in contrib.muon(0.1), optax.adafactor(0.1):
        with pytest.warns(UserWarning, match="stack of copies.*per_copy"):
            create(optimizer)
    create(contrib.muon(0.1, muon_weight_dimension_numbers=axes))
