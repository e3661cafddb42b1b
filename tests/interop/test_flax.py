import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import fnn
from fnn import interop, nn
from tests.core.test_effects import assert_distinct
from tests.support import (
    CLASSIFICATION,
    KEY,
    assert_close,
    assert_identical,
    blobs,
    stateful_net,
    training,
)

X = blobs()[0]


@pytest.fixture
def nnx():
    return pytest.importorskip(
        "flax.nnx", exc_type=ImportError, reason="NNX does not import under this JAX"
    )


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(not train, momentum=0.5, name="norm")(linen.Dense(8, name="fc")(x))
        return linen.Dropout(0.5, deterministic=not train)(x)


def nnx_block(rngs):
    from flax import nnx

    class Block(nnx.Module):
        def __init__(self):
            self.fc = nnx.Linear(4, 8, rngs=rngs)
            self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
            self.drop = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return self.drop(self.norm(self.fc(x)))

    return Block()


@pytest.fixture(params=["linen", "nnx"])
def child(request):
    if request.param == "linen":
        return lambda: interop.from_linen(Block(), X[:1])
    request.getfixturevalue("nnx")
    return lambda: interop.from_nnx(nnx_block)


def test_a_flax_child_has_its_statistics_and_dropout(child):
    model = nn.Sequential(flax=child())
    assert model == nn.Sequential(flax=child())
    params, run = model.init(KEY), jax.jit(model.run)
    first, ctx = run(params, training(model), X)
    assert_distinct([first == 0, run(params, ctx, X)[0] == 0])
    hidden = np.float64(X @ params["flax"]["fc"]["kernel"])
    mean, var = hidden.mean(0) / 2, (1 + hidden.var(0)) / 2
    assert_close(jax.tree.leaves(ctx.buffers), [mean, var])
    assert_close(
        first, 2 * (first != 0) * (hidden - hidden.mean(0)) / np.sqrt(hidden.var(0) + 1e-5)
    )
    assert_close(fnn.predict(model, params, ctx.buffers, X), (hidden - mean) / np.sqrt(var + 1e-5))


def test_a_flax_child_trains_and_exports(child):
    model = nn.Sequential(flax=nn.Remat(child()), out=nn.Linear(8, 3))
    state, history = fnn.fit(
        model, CLASSIFICATION, optax.adam(0.05), [blobs()] * 10, epochs=3, progress=False
    )
    assert history[-1]["loss"] < 0.6 * history[0]["loss"]
    assert (state.params["flax"]["fc"]["kernel"] != model.init(KEY)["flax"]["fc"]["kernel"]).all()
    program = fnn.export.inference(model, state.params, X, buffers=state.buffers)
    assert_close(program(X), fnn.predict(model, state.params, state.buffers, X))


def test_linen_variables_are_usable_as_they_are():
    variables = Block().init(KEY, X, False)
    got = fnn.predict(
        interop.from_linen(Block(), X),
        variables["params"],
        {"batch_stats": variables["batch_stats"]},
        X,
    )
    assert_close(got, Block().apply(variables, X, False))


def check_statistics(params, buffers):
    assert_close(buffers["norm"]["mean"], 0.1 * np.float64(X @ params["hidden"]["weight"]).mean(0))


def test_an_fnn_model_is_a_linen_child():
    class Parent(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            return 2 * interop.to_linen(stateful_net(), name="net")(x, train=train)

    variables = Parent().init(KEY, X, True)
    params = variables["params"]["net"]["model"]
    assert_identical(variables["batch_stats"]["net"]["model"], stateful_net().init_buffers())
    run = jax.jit(
        lambda v, key: Parent().apply(v, X, True, rngs={"dropout": key}, mutable="batch_stats")
    )
    (first, updated), (second, _) = run(variables, KEY), run(variables, jax.random.key(1))
    assert_distinct([first, second])
    check_statistics(params, buffers := updated["batch_stats"]["net"]["model"])
    assert_close(
        Parent().apply(variables | updated, X, False),
        2 * fnn.predict(stateful_net(), params, buffers, X),
    )


def test_an_fnn_model_is_an_nnx_child(nnx):
    parent = nnx.Sequential(interop.to_nnx(stateful_net(), rngs=nnx.Rngs(0)), jnp.tanh)

    def arrays(name):
        return nnx.to_pure_dict(nnx.state(parent.layers[0]))[name]

    run = nnx.jit(lambda model: model(X))
    first = run(parent)
    check_statistics(arrays("params"), arrays("buffers"))
    assert_distinct([first, run(parent)])
    grads = nnx.grad(lambda model: model(X).sum())(parent)
    assert len(jax.tree.leaves(grads)) == 5
    parent.eval()
    assert_close(
        run(parent), np.tanh(fnn.predict(stateful_net(), arrays("params"), arrays("buffers"), X))
    )


def test_an_nnx_that_cannot_be_imported_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(ImportError, match=f"under JAX {jax.__version__}.*works with JAX"):
        interop.from_nnx(lambda rngs: None)
