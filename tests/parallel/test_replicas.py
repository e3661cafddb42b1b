import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn import nn
from fnn.parallel import aggregate
from tests.support import KEY, arrays, assert_close, cases, normal, training

P = jax.P
MESH = fnn.parallel.data_parallel("cpu:0,1").mesh
HOW = {"NONE": "none", "SUM": "sum", "MEAN": "mean", "ONLY_FIRST_TOWER": "first"}


def on_replicas(fn, *specs, out=None):
    return jax.jit(jax.shard_map(fn, mesh=MESH, in_specs=specs, out_specs=out or P("data")))


@cases("aggregation", lambda case: "enum_value" in case)
def test_aggregation_matches_tensorflow(name, case):
    ref = arrays("aggregation", name)
    combine = functools.partial(aggregate, how=HOW[name])
    copies = on_replicas(combine, P("data"))({"v": ref["per_replica"]})["v"]
    assert_close(copies, ref["on_write_copies"])
    assert_close(jax.vmap(combine, axis_name="data")(ref["per_replica"]), ref["on_write_copies"])
    if case["on_read"] == "ok":
        assert_close(copies[1], ref["on_read"])


def test_an_sgd_step_matches_tensorflow_and_a_second_sum_is_refused():
    ref = arrays("aggregation", "sgd_step")

    def stepped(how, own=True):
        def step(w, x, y):
            at = jax.lax.pcast(w, "data", to="varying") if own else w
            grad = jax.grad(lambda w: jnp.mean((x[0] @ w - y[0]) ** 2))(at)
            return (w - 0.1 * aggregate(grad, how))[None]

        return on_replicas(step, P(), P("data"), P("data"))(ref["w0"], ref["x"], ref["y"])[1]

    assert_close(stepped("sum"), ref["w_unscaled"])
    assert_close(stepped("mean"), ref["w_loss_over_replicas"])
    assert_close(stepped("mean"), ref["w_single_device"])
    with pytest.raises(ValueError, match="already the same in every replica"):
        stepped("mean", own=False)


def test_the_first_replica_is_taken_whatever_the_others_hold():
    first = on_replicas(functools.partial(aggregate, how="first"), P("data"))
    assert first(np.float32([1, np.nan])).tolist() == [1, 1]
    assert first(np.array([False, True])).tolist() == [False, False]


def network(axis_name):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False),
        nn.BatchNorm(4, axis_name=axis_name),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 2, groups=4),
        nn.LayerNorm(4),
        lambda x: x.reshape(len(x), -1, 4),
        nn.TransformerBlock(4, 2, causal=True),
        nn.LSTM(4, 3),
        lambda outputs: outputs[0],
    )


@pytest.mark.thorough
def test_batch_norm_across_a_named_axis_and_the_tuned_layers_equal_the_whole_batch():
    def loss(axis_name, params, x):
        model = network(axis_name)
        y, ctx = model.run(params, training(model), x)
        value = jnp.sin(y).mean()
        return (aggregate(value, "mean") if axis_name else value), ctx.buffers

    def flat(result):
        return np.concatenate([*map(np.ravel, jax.tree.leaves(result))])

    whole, parts = (jax.grad(functools.partial(loss, n), has_aux=True) for n in (None, "data"))
    params, x = jax.jit(network(None).init)(KEY), normal(4, 8, 8, 3)
    sharded = jax.jit(jax.shard_map(parts, mesh=MESH, in_specs=(P(), P("data")), out_specs=P()))
    for got, expected in zip(sharded(params, x), jax.jit(whole)(params, x), strict=True):
        assert_close(flat(got), flat(expected), 1e-4)


def test_a_missing_axis_is_named():
    layer = nn.BatchNorm(2, axis_name="data")
    with pytest.raises(ValueError, match="BatchNorm: there is no axis named 'data'"):
        layer.run(layer.init(KEY), training(layer), jnp.ones((3, 2)))
