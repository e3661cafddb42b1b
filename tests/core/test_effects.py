import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn import nn
from tests.support import (
    KEY,
    Counter,
    Custom,
    assert_close,
    assert_identical,
    normal,
    stateful_net,
    training,
)

X = jnp.ones(64)
TRANSFORMS = {
    "scan": lambda f, x: jax.lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "cond": lambda f, x: jax.lax.cond(x[0] > 0, f, f, x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
    "jit": lambda f, x: jax.jit(f)(x),
    "vmap": lambda f, x: jax.vmap(f)(x[None])[0],
    "grad": lambda f, x: jax.grad(lambda x: f(x).sum())(x),
}


def run(model, *args):
    return model.run(model.init(KEY), training(model), *args)


def remat(block, *args):
    p, ctx = fnn.unbind(block)
    y, ctx = jax.checkpoint(block.run)(p, ctx, *args)
    fnn.commit(block, ctx)
    return y


def assert_distinct(arrays):
    assert not any(np.array_equal(a, b) for a, b in itertools.combinations(arrays, 2))


def test_every_draw_differs_across_layers_calls_and_runs():
    def twice(m):
        return [jax.random.key_data(fnn.next_key(m)) for _ in range(2)]

    def forward(m):
        return [*m.a(), *twice(m.a), *m.a(), *m.b(), *remat(m.a), *m.a(), *twice(m)]

    net = Custom(forward, a=Custom(twice), b=Custom(twice))
    first, ctx = run(net)
    assert_distinct(first + net.run({}, ctx)[0])
    assert_identical(jax.jit(net.run)({}, training(net))[0], first)


def test_adding_a_dropout_leaves_the_other_masks_alone():
    one = Custom(lambda m: m.b(X), b=nn.Dropout(0.5))
    two = Custom(lambda m: (m.a(X), m.b(X))[1], a=nn.Dropout(0.5), b=nn.Dropout(0.5))
    assert_identical(run(one)[0], run(two)[0])


def test_dropout_and_batch_norm_are_right_under_plain_jit_and_scan():
    net, x = stateful_net(), normal(16, 4)
    params, ctx, outputs = net.init(KEY), training(net), []
    for _ in range(3):
        y, ctx = jax.jit(net.run)(params, ctx, x)
        outputs.append(y)
    assert_distinct(outputs)
    mean = np.float64(x @ params["hidden"]["weight"]).mean(0)
    assert_close(ctx.buffers["norm"]["mean"], mean * (1 - 0.9**3))
    _, scanned = jax.lax.scan(lambda c, _: net.run(params, c, x)[::-1], training(net), length=3)
    assert_close(scanned, jnp.stack(outputs))


def test_dropout_without_a_key_names_the_layer():
    with pytest.raises(RuntimeError, match=r"body/0 \(Dropout\): needs a random key"):
        nn.Sequential(body=nn.Sequential(nn.Dropout(0.5))).run({}, fnn.Context(train=True), X)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), Counter()], ids=["key", "buffer"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_an_effect_in_a_raw_transform_raises_and_shows_the_fix(name, layer):
    net = Custom(lambda m, x: TRANSFORMS[name](m.block, x), block=layer)
    for runner in (net.run, jax.jit(net.run)):
        with pytest.raises(RuntimeError, match=r"(?s)block \(\w+\): .*fnn.unbind.*fnn.commit"):
            runner({}, training(net), X)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_reading_parameters_in_a_raw_transform_works(name):
    net = Custom(lambda m, x: TRANSFORMS[name](m.fc, x), fc=nn.Linear(64, 64))
    weight = net.init(KEY)["fc"]["weight"]
    assert_close(run(net, X)[0], TRANSFORMS[name](lambda x: x @ weight, X))


def test_the_boundary_inside_a_raw_transform_allows_reading_only():
    def scanned(block):
        return Custom(lambda m, x: TRANSFORMS["scan"](lambda x: remat(m.b, x), x), b=block)

    assert_close(run(scanned(nn.Tanh()), X)[0], np.tanh(np.tanh(np.ones(64))))
    for block in (nn.Sequential(nn.Dropout(0.5)), Counter()):
        with pytest.raises(RuntimeError, match="inside a JAX transform"):
            run(scanned(block), X)


def test_a_buffer_read_in_a_transform_cannot_be_written_later():
    def forward(m, x):
        jax.jit(lambda: m.counter.count.value)()
        return m.counter(x)

    with pytest.raises(RuntimeError, match="after a JAX transform had read it"):
        run(Custom(forward, counter=Counter()), X)


def test_rematerializing_changes_no_mask_gradient_or_buffer():
    def loss(params, net):
        y, ctx = net.run(params, training(net), normal(16, 4))
        return sum((part**2).sum() for part in y), (y, ctx.buffers)

    plain = Custom(lambda m, x: [m.b(x), m.b(x), m.b(x)], b=stateful_net())
    mixed = Custom(lambda m, x: [remat(m.b, x), m.b(x), remat(m.b, x)], b=stateful_net())
    params, grad = plain.init(KEY), jax.jit(jax.grad(loss, has_aux=True), static_argnums=1)
    assert_close(grad(params, mixed), grad(params, plain))


def test_a_scan_through_the_boundary_equals_a_python_loop():
    def scanned(m):
        p, ctx = fnn.unbind(m.b)
        ctx, ys = jax.lax.scan(lambda c, _: m.b.run(p, c, X)[::-1], ctx, length=3)
        fnn.commit(m.b, ctx)
        return [*ys, m.b(X)]

    block = nn.Sequential(nn.Dropout(0.5), Counter())
    ys, ctx = run(Custom(scanned, b=block))
    assert_identical(ys, run(Custom(lambda m: [m.b(X) for _ in range(4)], b=block))[0])
    assert_distinct(ys)
    assert ctx.buffers["b"]["1"]["count"] == 4


def test_a_lent_key_is_retired_even_if_the_old_context_is_committed():
    def forward(m):
        p, ctx = fnn.unbind(m.b)
        y, _ = m.b.run(p, ctx, X)
        fnn.commit(m.b, ctx)
        return y, m.b(X)

    assert_distinct(run(Custom(forward, b=nn.Dropout(0.5)))[0])


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m: fnn.unbind(m.b), r"b \(Sequential\): fnn.unbind was not followed"),
        (lambda m: (fnn.unbind(m.b), m.b(X)), r"b/0 \(Dropout\).*between fnn.unbind"),
        (lambda m: (fnn.unbind(m.b), fnn.unbind(m.b)), "between fnn.unbind"),
        (lambda m: (fnn.unbind(m.b[0]), fnn.unbind(m.b)), "commit b/0"),
        (lambda m: fnn.commit(m.b, fnn.Context(train=True)), "needs an earlier"),
    ],
)
def test_a_misused_boundary_raises(forward, message):
    with pytest.raises(RuntimeError, match=message):
        run(Custom(forward, b=nn.Sequential(nn.Dropout(0.5))))


def test_errors_behind_the_boundary_name_the_whole_path():
    net = Custom(lambda m: remat(m.b, X), b=nn.Sequential(fc=nn.Linear(3, 3)))
    with pytest.raises(ValueError, match=r"^b/fc \(Linear\)"):
        run(net)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), Counter()], ids=["key", "buffer"])
def test_an_effect_through_a_copy_that_outlived_its_call_raises(layer):
    escaped, _ = fnn.call(lambda m: m, layer, {}, training(layer))
    with pytest.raises(RuntimeError, match="after its call had returned"):
        escaped(X)


def test_buffers_work_under_vmap_and_give_the_right_gradient_under_checkpoint():
    def forward(m, x):
        m.total.set(m.total.value + x)
        return x * m.total.value

    net = Custom(forward, total=fnn.Buffer((), fnn.init.Constant(2.0)))
    xs = jnp.array([1.0, 5.0])
    _, ctx = jax.vmap(lambda x: net.run({}, training(net), x))(xs)
    assert_close(ctx.buffers["total"], xs + 2)
    assert jax.grad(lambda x: jax.checkpoint(net.run)({}, training(net), x)[0])(3.0) == 5


def test_a_buffer_keeps_its_shape_and_kind_and_the_given_context_is_untouched():
    for value in (jnp.zeros(2, int), 0.5):
        with pytest.raises(ValueError, match=r"'count' is int32\[\]"):
            fnn.call(lambda m, v: m.count.set(v), Counter(), {}, training(Counter()), value)
    before = training(Counter())
    assert Counter().run({}, before, X)[1].buffers == {"count": 1}
    assert before.buffers == {"count": 0}


@pytest.mark.parametrize(
    ("forward", "advice"),
    [
        (lambda self, x: x - self.mean, r"Read it with \.value"),
        (lambda self, x: jnp.sqrt(self.mean), r"Read it with \.value"),
        (lambda self, x: self.mean.copy_(x), r"write it with \.set"),
        (lambda self, x: setattr(self.mean, "value", x), r"self\.mean\.set"),
        (lambda self, x: setattr(self, "mean", x), r"self\.mean\.set"),
        (lambda self, x: self.training, r"fnn\.is_training"),
    ],
)
def test_a_habit_from_pytorch_is_told_what_to_write(forward, advice):
    model = Custom(forward, mean=fnn.Buffer((64,), fnn.init.Constant(0)))
    with pytest.raises(Exception, match=advice):
        model.run({}, training(model), X)
