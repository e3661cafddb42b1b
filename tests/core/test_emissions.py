"""`emit`, `emitted`, `global_step`, and terms added to a `Weighted`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn import nn
from tests.support import KEY, Custom, assert_close, normal, training
from tests.train.toys import ONES, fit, line, weight


class Block(fnn.Module):
    def __init__(self):
        self.w = fnn.param((4, 4), fnn.init.Normal(0.5))

    def __call__(self, x):
        fnn.emit(self, "aux", jnp.square(y := jnp.tanh(x @ self.w)).mean())
        return y


def ask(model, x, name="aux"):
    def run(bound):
        bound(x)
        return fnn.emitted(bound, name)

    return fnn.call(run, model, model.init(KEY), training(model))[0]


X, MASK = normal(10, 4), np.arange(4) < np.arange(10)[:, None] % 4 + 1


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (nn.Repeat(Block(), 4), {}),
        (nn.Repeat(nn.Remat(Block()), 4), {"placement": fnn.parallel.fully_sharded("cpu")}),
        (nn.Remat(nn.Repeat(nn.Repeat(Block(), 2), 2)), {}),
        (nn.Repeat(Block(), 4), {"microbatches": 3}),
    ],
)
def test_an_emitted_term_has_the_gradient_of_the_formula_written_out(model, options):
    # Parts weight a scalar by their tokens, so there a mean over examples needs equal rows.
    mask = MASK[2:3].repeat(10, 0) if "microbatches" in options else MASK

    def objective(model, x):
        loss = fnn.Weighted(model(x[0]) ** 3, x[1])
        return {"loss": loss + 0.3 * sum(v.sum() for v in fnn.emitted(model, "aux").values())}

    def plain(params):
        x, aux = X, 0
        for w in params["w"].reshape(4, 4, 4):
            aux += jnp.square(x := jnp.tanh(x @ w)).mean()
        return (x**3 * mask).sum() / mask.sum() + 0.3 * aux

    state = fnn.TrainState.create(model, optax.sgd(1), KEY)
    compute = jax.jit(lambda: fnn.compute_gradients(model, objective, state, (X, mask), **options))
    grads, _, metrics = compute()
    assert_close((metrics["loss"], grads), jax.jit(jax.value_and_grad(plain))(state.params))


def test_values_come_by_path_stacked_or_listed():
    def forward(self, x):
        self.deep(self.once(self.twice(self.twice(x))))
        fnn.emit(self, "aux", 1.0)
        assert [*fnn.emitted(self.once, "aux")] == [""]

    deep = nn.Sequential(once=nn.Repeat(Block(), 3))
    model = Custom(forward, twice=Block(), once=Block(), once_more=Block(), deep=deep)
    shapes = jax.tree.map(jnp.shape, ask(fnn.capture(model, "once"), X))
    assert shapes == {"twice": [(), ()], "once": (), "deep/once": (3,), "": ()}


def test_what_nobody_asks_for_is_not_compiled():
    model = nn.Repeat(nn.Remat(Custom(lambda m, x: fnn.emit(m, "aux", jnp.sin(x)) or x * 2)), 2)
    with jax.check_tracer_leaks():
        assert "sine" not in jax.jit(model.apply).lower({}, X).compile().as_text()


def through_checkpoint(self, x, fn):
    p, ctx = fnn.unbind(self.block)
    y, ctx = jax.checkpoint(lambda p, ctx: fnn.call(fn, self.block, p, ctx))(p, ctx)
    fnn.commit(self.block, ctx)
    return y


def test_a_value_is_never_lost_silently():
    for forward in [
        lambda m, x: jax.vmap(m.block)(x),
        lambda m, x: through_checkpoint(m, x, lambda block: block(x)),
    ]:
        with pytest.raises(fnn.EffectError, match="block emitted 'aux' inside a JAX transform"):
            ask(nn.Remat(Custom(forward, block=Block())), X)
    with pytest.raises(fnn.EffectError, match="call the model first"):
        fnn.call(lambda m: fnn.emitted(m, "aux"), nn.Identity(), {}, fnn.Context(train=True))
    with pytest.warns(UserWarning, match="Did you mean 'aux'"):
        assert ask(Block(), X, "auxx") == {}
    assert ask(nn.Identity(), X) == {}


def test_a_transform_of_ones_own_can_pass_values_on():
    def forward(self, x):
        _, found = through_checkpoint(self, x, lambda m: (m(x), fnn.emitted(m, "aux")))
        fnn.emit(self.block, "aux", found[""])

    direct = ask(nn.Sequential(block=Block()), X)
    assert_close(ask(Custom(forward, block=Block()), X), direct)


def test_the_global_step_reaches_objectives_layers_and_validation(tmp_path):
    def objective(model, x):
        return {"loss": -model(x), "seen": fnn.global_step(model)}

    stepped = Custom(lambda m, x: m.line(x) * fnn.global_step(m), line=line())
    job = nn.Remat(stepped), objective, optax.sgd(1.0), fnn.data.Batches(ONES, 4)
    options = {"validation": [ONES], "microbatches": 2, "checkpoints": tmp_path}
    fit(*job, max_steps=3, **options)
    state, history = fit(*job, epochs=3, **options)
    assert weight(state.replace(params=state.params["line"])) == sum(range(6))
    assert (history["seen"], history["val_seen"]) == ([0.5, 2.5, 4.5], [2, 4, 6])
    assert fnn.evaluate(*job[:2], state, [ONES])["seen"] == 6
    with pytest.raises(fnn.EffectError, match="needs the global step"):
        stepped.apply(state.params, ONES)
    assert Custom(lambda m: fnn.global_step(m, default=7)).apply({}) == 7


def test_arithmetic_on_a_weighted_is_arithmetic_on_its_mean():
    def mean(entry):
        return jnp.where(MASK, entry.values, 0).sum() / MASK.sum()

    entry, plain = fnn.Weighted(np.where(MASK, X, np.nan), MASK), X[MASK].mean()
    for formula in [lambda a: np.float32(2) + a * 3 - 1, lambda a: jnp.ones(()) - a / 4]:
        assert mean(formula(entry)) == pytest.approx(float(formula(plain)), 1e-5)
    assert jax.grad(lambda factor: mean(factor * entry))(2.0) == pytest.approx(plain, 1e-5)
    assert mean(entry + X[:, 0]) == pytest.approx((X + X[:, :1])[MASK].mean(), 1e-5)
    with pytest.raises(fnn.ShapeError, match="leading axes"):
        entry + np.ones(4)
    with pytest.raises(fnn.ArgumentError, match="different weights"):
        entry + entry


@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Remat])
def test_a_layer_reads_the_values_of_its_present_call(wrap):
    class Echo(fnn.Module):
        def __call__(self, x):
            fnn.emit(self, "seen", x)
            return x + sum(jax.tree.leaves(fnn.emitted(self, "seen")))

    model = nn.Sequential(wrap(Echo()))
    assert fnn.call(lambda m: m(m(1.0)), model, {}, training(model))[0] == 4
