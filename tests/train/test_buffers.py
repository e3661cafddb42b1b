"""State is never made up: fresh buffers, and integers that do not fit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn import nn
from fnn.init import Constant
from tests.support import KEY, Custom, assert_identical, stateful_net, training

SGD, HUGE = optax.sgd(1), np.array([2**32 + 1])


def codebook():
    return Custom(lambda m, x: x, codes=fnn.Buffer((3,), fnn.init.Normal()), fc=nn.Linear(1, 1))


@pytest.mark.parametrize("placement", [None, fnn.parallel.data_parallel])
@pytest.mark.parametrize("held", [None, "norm"])
def test_given_parameters_beside_fresh_statistics_in_a_held_layer_warn(held, placement):
    model = nn.Sequential(body=fnn.evaluating(stateful_net(), held))
    options = {"params": model.init(KEY), "placement": placement and placement()}
    with pytest.warns(UserWarning, match="buffers are not, and 'body/norm/mean'"):
        fnn.TrainState.create(model, SGD, KEY, **options)
    fnn.TrainState.create(model, SGD, KEY, buffers=model.init_buffers(), **options)


def test_statistics_that_will_be_learned_do_not_warn():
    model = fnn.evaluating(stateful_net(), "drop")
    state = fnn.TrainState.create(model, SGD, KEY, params=model.init(KEY))
    assert not state.buffers["norm"]["mean"].any()


def test_random_buffers_follow_the_seed():
    model = codebook()
    zero, one = (fnn.TrainState.create(model, SGD, jax.random.key(s)).buffers for s in (0, 1))
    assert_identical((zero, one), (model.init_buffers(KEY), model.init_buffers(jax.random.key(1))))
    assert (zero["codes"] != one["codes"]).all()
    with pytest.warns(UserWarning, match="'codes' is drawn anew"):
        fnn.TrainState.create(model, SGD, KEY, params=model.init(KEY))


def counter(dtype=jnp.int32, start=0):
    count = fnn.Buffer((1,), Constant(start), dtype=dtype)
    return Custom(lambda m, x: m.count.set(x), count=count)


def applied(layer, *args, **kwargs):
    return layer.run(layer.init(KEY), training(layer), *args, **kwargs)


@pytest.mark.parametrize(
    "call",
    [
        lambda: applied(nn.Embedding(3, 2), HUGE),
        lambda: applied(nn.Embedding(3, 2), [HUGE]),
        lambda: applied(fnn.models.GPT2(3, context=2, width=2, depth=1, heads=1), HUGE[None]),
        lambda: applied(nn.GRU(1, 1), np.ones((1, 2, 1)), lengths=HUGE),
        lambda: applied(nn.MaxPool1d(1), HUGE[None, None]),
        lambda: applied(counter(), HUGE),
        lambda: applied(counter(jnp.int8), jnp.array([300])),
        lambda: applied(counter(jnp.uint32), jnp.array([-1])),
        lambda: counter(jnp.int8, 300).init_buffers(KEY),
        lambda: fnn.predict(counter(), {}, {"count": HUGE}, jnp.array([1])),
        lambda: fnn.TrainState.create(counter(), SGD, KEY, buffers={"count": HUGE}),
        lambda: fnn.losses.cross_entropy(np.ones((1, 2)), HUGE),
        lambda: fnn.metrics.accuracy(np.ones((1, 2)), HUGE),
        lambda: fnn.ops.rotary(np.ones((1, 1, 2)), HUGE),
    ],
)
def test_integers_that_do_not_fit_are_refused(call):
    with pytest.raises(ValueError, match="integers beyond"):
        call()


def test_integers_that_become_floats_keep_their_size():
    assert applied(nn.Linear(1, 1, weight_init=Constant(1.0)), HUGE)[0] == 2.0**32
    assert fnn.losses.absolute_error(np.zeros(1), HUGE) == 2.0**32


def test_what_may_wrap_unseen_warns():
    with pytest.warns(UserWarning, match="is int8, and got int32"):
        jax.jit(lambda x: applied(counter(jnp.int8), x))(jnp.array([3]))
    with pytest.warns(UserWarning, match="32 bits of a seed"):
        fnn.fit(codebook(), lambda m, x: {"loss": x}, SGD, [np.ones(1)], seed=2**32, progress=False)


def test_random_buffers_without_a_key_are_warned_of():
    model = Custom(None, waves=fnn.Buffer((2,), fnn.init.Normal()))
    with pytest.warns(UserWarning, match="'waves' is random"):
        assert_identical(model.init_buffers(), model.init_buffers(jax.random.key(0)))


def test_integers_that_do_not_fit_are_refused_wherever_state_comes_in():
    count = fnn.Buffer((1,), fnn.init.Constant(0), dtype="int32")
    model, x = Custom(lambda self, x: x + self.n.value, n=count), np.zeros(1, "i4")
    buffers = {"n": np.array([2**32 + 1])}
    for call in (
        lambda: fnn.evaluate(model, lambda m, b: {"loss": m(b)}, ({}, buffers), [x]),
        lambda: fnn.export.inference(model, {}, x, buffers=buffers),
        lambda: fnn.interop.from_torch(model, buffers),
        lambda: fnn.export.inference(fnn.nn.ReLU(), {}, x)(np.uint32([3e9])),
        lambda: fnn.nn.ReLU().apply({}, buffers["n"]),
    ):
        with pytest.raises(ValueError, match="integers beyond"):
            call()
