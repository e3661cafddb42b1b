import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn import nn
from tests.core.test_effects import assert_distinct
from tests.support import (
    KEY,
    Custom,
    assert_close,
    assert_identical,
    normal,
    stateful_net,
    training,
)


def block():
    return nn.Sequential(fc=nn.Linear(4, 4, bias=False), norm=nn.BatchNorm(4), drop=nn.Dropout(0.3))


def outcome(model, params):
    def loss(params):
        y, ctx = model.run(params, training(model), normal(16, 4))
        return jnp.sin(y).sum(), (y, ctx.buffers)

    return jax.jit(jax.grad(loss, has_aux=True))(params)


def test_remat_changes_no_path_value_mask_gradient_or_buffer():
    plain = Custom(lambda m, x: m.a(x) + m.a(x), a=stateful_net())
    wrapped = fnn.replace(plain, "a", nn.Remat)
    assert_identical(wrapped.init(KEY), plain.init(KEY))
    assert_close(outcome(wrapped, plain.init(KEY)), outcome(plain, plain.init(KEY)))
    grad = jax.grad(lambda p: wrapped.run(p, training(wrapped), normal(16, 4))[0].sum())
    assert "remat" in str(jax.make_jaxpr(grad)(plain.init(KEY))).replace("checkpoint", "remat")


@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Remat], ids=["plain", "remat"])
def test_repeat_equals_its_copies_run_one_after_another(wrap):
    tower, one = nn.Repeat(wrap(block()), 3), block()
    params = tower.init(KEY)
    assert_distinct(params["fc"]["weight"])

    def by_hand(params):
        x, key, buffers = normal(16, 4), KEY, []
        for i in range(3):
            x, ctx = one.run(jax.tree.map(lambda p, i=i: p[i], params), training(one, key), x)
            key = ctx.key
            buffers.append(ctx.buffers)
        return jnp.sin(x).sum(), (x, jax.tree.map(lambda *b: jnp.stack(b), *buffers))

    assert_close(outcome(tower, params), jax.jit(jax.grad(by_hand, has_aux=True))(params))


def test_each_copy_and_each_call_of_repeat_draws_its_own_mask():
    def masks(m):
        return m.tower.scan(lambda layer, carry, _: (carry, layer(jnp.ones(64))), None)[1]

    net = Custom(lambda m: [*masks(m), *masks(m)], tower=nn.Repeat(nn.Dropout(0.5), 3))
    assert_distinct(net.run({}, training(net))[0])


def test_the_program_of_a_repeated_transformer_does_not_grow_with_depth():
    def lines(depth):
        model = fnn.models.GPT2(10, context=8, width=8, depth=depth, heads=2, repeat=True)
        grad = jax.jit(jax.grad(lambda p: model.apply(p, np.zeros((1, 8), int)).sum()))
        return grad.lower(jax.eval_shape(model.init, KEY)).as_text().count("\n")

    assert lines(48) == lines(4)


def test_errors_inside_repeat_name_the_path():
    net = nn.Sequential(tower=nn.Repeat(nn.Sequential(fc=nn.Linear(4, 5)), 2))
    with pytest.raises(
        ValueError, match=r"tower \(Repeat\).*takes, float32\[4\]; got float32\[5\]"
    ):
        net.apply(net.init(KEY), jnp.ones(4))
    with pytest.raises(ValueError, match=r"tower/fc \(Linear\)"):
        net.apply(net.init(KEY), jnp.ones(3))


def test_a_slice_of_a_sequential_raises_with_a_fix_that_works():
    net = nn.Sequential(nn.ReLU(), nn.Tanh())
    with pytest.raises(fnn.ArgumentError, match="no slice"):
        net[0:1]
    assert nn.Sequential(*list(net)[0:1]) == nn.Sequential(nn.ReLU())
