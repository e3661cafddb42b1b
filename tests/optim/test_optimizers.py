import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn import optim
from tests.support import (
    CLASSIFICATION,
    KEY,
    arrays,
    assert_close,
    assert_identical,
    blobs,
    cases,
    stateful_net,
)


def descend(optimizer, params, grads):
    """The parameters and the optimizer's state after each gradient, under jit."""

    def step(carry, grad):
        updates, state = optimizer.update(grad, carry[1], carry[0])
        return ((optax.apply_updates(carry[0], updates), state),) * 2

    return jax.jit(lambda: jax.lax.scan(step, (params, optimizer.init(params)), grads)[1])()


@cases("tf_optimizers")
def test_optimizers_match_tensorflow(name, case):
    ref, given = arrays("tf_optimizers", name), case["arguments"]
    rate = case["learning_rate"] or (lambda step: jnp.asarray(ref["rates"])[step])
    optimizer, slots = {
        "GradientDescent": lambda: (optax.sgd(rate), {}),
        "Momentum": lambda: (
            optax.sgd(rate, given["momentum"], given["use_nesterov"]),
            {"momentum": "trace"},
        ),
        "Adagrad": lambda: (
            optax.adagrad(rate, given["initial_accumulator_value"], eps=0.0),
            {"accumulator": "sum_of_squares"},
        ),
        "Adam": lambda: (
            optim.adam_v1(rate, b1=given["beta1"], b2=given["beta2"], eps=given["epsilon"]),
            {"m": "mu", "v": "nu"},
        ),
    }[case["optimizer"]]()
    params, states = descend(optimizer, ref["p0"], ref["grads"])
    tolerance = 1e-4 if case["optimizer"] == "Adam" else 1e-5
    assert_close(params, ref["params"], tolerance)
    for theirs, ours in slots.items():
        assert_close(getattr(states[0], ours)[-1], ref[f"final_{theirs}"], tolerance)


@cases("paddle_adam")
@pytest.mark.parametrize(
    "adam", [optim.adam_v1, optax.inject_hyperparams(optim.adam_v1)], ids=["plain", "injected"]
)
def test_adam_v1_matches_fluid(name, case, adam):
    ref, options = arrays("paddle_adam", name), {"b1": case["beta1"], "b2": case["beta2"]}
    optimizer = adam(case["learning_rate"], eps=case["epsilon"], **options)
    assert_close(descend(optimizer, ref["p0"], ref["grads"])[0], ref["params"], 1e-4)


@cases("polynomial_decay")
def test_polynomial_decay_matches_tensorflow_under_jit(name, case):
    ref, options = arrays("polynomial_decay", name), {k: case[k] for k in ("power", "cycle")}
    schedule = optim.polynomial_decay(
        case["learning_rate"], case["decay_steps"], end=case["end_learning_rate"], **options
    )
    assert_close(jax.jit(schedule)(ref["steps"]), ref["rates"], 2e-5)


def test_cycles_are_counted_exactly_far_into_a_run():
    schedule = jax.jit(optim.polynomial_decay(1.0, 30, end=0.0, cycle=True))
    assert_close(schedule(jnp.array([90, 1_500_000_000])), np.zeros(2))
    assert_close(schedule(1_500_000_001), 29 / 1_500_000_030)
    with pytest.raises(ValueError, match="decay_steps"):
        optim.polynomial_decay(0.1, 0)


@cases("ema")
def test_the_moving_average_matches_tensorflow_under_jit(name, case):
    ref, first = arrays("ema", name), case["first_num_updates"]
    tensor = case["source"] == "tensor"  # TensorFlow starts these at zero, and debiases no others
    jump = optax.stateless(lambda values, params: values - params)
    options = {"num_updates": False if first is None else first}
    optimizer = optim.ema(
        jump, case["decay"], zero_debias=case["zero_debias"] and tensor, **options
    )
    start = ref["v0"] * 0 if name == "tensor" else ref["v0"]
    _, states = descend(optimizer, start, ref["values"])
    assert_close(jax.vmap(optim.averaged)(states), ref["averages"])
    assert_close(optim.averaged(optimizer.init(start)), start)


def test_the_average_of_half_precision_weights_keeps_moving():
    optimizer = optim.ema(optax.sgd(1.0), 0.999)
    grads = jnp.zeros(100, jnp.bfloat16).at[0].set(-1)
    _, states = descend(optimizer, jnp.bfloat16(1), grads)
    assert_close(states.moving_average[-1], 2 - 0.999**100)


def test_frozen_parameters_keep_every_bit_and_get_no_slots():
    model = stateful_net()
    optimizer = optim.freeze(optax.adamw(0.1, weight_decay=0.5), ["hidden", "**/bias"])
    params = model.init(KEY)
    params["out"]["bias"] = jnp.array([-0.0, 1.0, 0.0])
    before = fnn.TrainState.create(model, optimizer, KEY, params=params)
    after, _ = fnn.fit(
        model, CLASSIFICATION, optimizer, [blobs()] * 3, state=before, progress=False
    )
    assert_identical(after.params["hidden"], params["hidden"])
    assert_identical(after.params["out"]["bias"], params["out"]["bias"])
    assert (after.params["out"]["weight"] != params["out"]["weight"]).all()
    assert [leaf.shape for leaf in jax.tree.leaves(after.opt_state[0].mu)] == [(8,), (8, 3)]


def test_a_decay_selector_may_name_frozen_parameters():
    optimizer = optim.freeze(optax.adamw(1.0, weight_decay=0.25, mask=optim.mask("!a")), "a")
    params = {"a": jnp.ones(()), "b": jnp.ones(())}
    updates, _ = optimizer.update({"a": 0.0, "b": 0.0}, optimizer.init(params), params)
    assert updates == {"a": 0, "b": -0.25}


def test_weight_decay_follows_a_selector():
    params = {"fc": {"weight": jnp.ones(()), "bias": jnp.ones(())}}
    optimizer = optax.adamw(1.0, weight_decay=0.25, mask=optim.mask("!**/bias"))
    updates, _ = optimizer.update(
        jax.tree.map(jnp.zeros_like, params), optimizer.init(params), params
    )
    assert updates == {"fc": {"weight": -0.25, "bias": 0}}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda: optim.freeze(optax.sgd(1), "hiden").init({"hidden": 0.0}),
            "Did you mean 'hidden'",
        ),
        (lambda: optim.ema(optax.sgd(1), 0.9).init({"n": 1}), "'n', which holds integers"),
        (lambda: optim.ema(optax.sgd(1), 1.0), "below 1"),
        (lambda: optim.averaged(optax.sgd(1).init(0.0)), "0 moving averages"),
        (lambda: optim.set_learning_rate(optax.sgd(1).init(0.0), 1), "inject_hyperparams"),
        (
            lambda: optim.set_learning_rate(
                optax.inject_hyperparams(optax.sgd)(optax.constant_schedule(1.0)).init(0.0), 1
            ),
            "follows a schedule",
        ),
    ],
)
def test_mistakes_raise(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_a_decay_does_not_rise_to_its_default_end():
    with pytest.raises(ValueError, match="would rise from 2e-05 to 0.0001; set end"):
        fnn.optim.polynomial_decay(2e-5, 100)


def test_ema_refuses_a_count_that_would_make_the_decay_negative():
    with pytest.raises(fnn.ArgumentError, match="num_updates"):
        optim.ema(optax.sgd(1.0), 0.9, num_updates=-10)
