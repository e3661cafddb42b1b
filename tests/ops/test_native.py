"""Loading the kernels, their handlers' checks, and their use of threads."""

import concurrent.futures
import os
import pickle

import jax
import numpy as np
import pytest

import fnn
from fnn.ops import native
from tests.ops.forms import WITH_KERNELS
from tests.support import assert_identical, python

# Valid calls: the shapes of the arguments and of the results, and the settings. Lists are booleans.
_X, _W, _Y, _ONE = (2, 5, 4), (3, 2, 6), (2, 3, 6), [1, 1, 1, 1]
_STEPS = [[3, 2], (4, 12), (1, 2, 4)]
CALLS = {
    "convolution": ([_X, _W], [_Y], [3, 1, 1, 0, 2, 0]),
    "input_gradient": ([_Y, _W], [_X], [3, 1, 1, 0, 2, 0]),
    "weight_gradient": ([_X, _Y], [_W], [3, 1, 1, 0, 2, 0]),
    "max_pool": ([_X], [(2, 3, 4)], [3, 1, 1, 0]),
    "max_pool_gradient": ([_X, (2, 3, 4), (2, 3, 4)], [_X], [3, 1, 1, 0]),
    "column_moments": ([_X], [(2, 4)], [0]),
    "column_sums": ([_X, (4,), _X], [(2, 4)], [0]),
    "layer_norm": ([_X, (4,), (4,), ()], [_X], [0]),
    "layer_norm_gradient": ([_X, (4,), _X, ()], [_X, (2, 4)], [0]),
    "attention": ([(2, 5, 2, 3)] * 3 + [[2, 1, 5, 5], _ONE], [(2, 5, 2, 3)], [1, 1, 1, 2]),
    "attention_gradient": (
        [(2, 5, 2, 3)] * 3 + [[2, 1, 5, 5], _ONE, (2, 5, 2, 3)],
        [(2, 5, 2, 3)] * 3,
        [1, 1, 1, 2],
    ),
    "recurrence": (
        [*_STEPS, (3, 2, 12), (12,)],
        [(3, 2, 4), (1, 2, 4), (3, 2, 12), (3, 2, 4)],
        [0],
    ),
    "recurrence_gradient": (
        [*_STEPS, (3, 2, 4), (3, 2, 12), (3, 2, 4), (3, 2, 4), (1, 2, 4)],
        [(3, 2, 12), (3, 2, 12), (1, 2, 4)],
        [0],
    ),
    "thin_product": ([(2, 3), (4, 3)], [(2, 4)], (1,)),
}
# The gradients of a network with every kernel, large enough for threads to share each.
NETWORK = """
import jax, numpy as np, fnn
from fnn import nn
model = nn.Sequential(
    nn.Conv2d(3, 32, 5, stride=2), nn.BatchNorm(32), nn.Conv2d(32, 48, 3), nn.MaxPool2d(2),
    nn.Conv2d(48, 48, 3, groups=48), nn.ConvTranspose2d(48, 32, 2, stride=2), nn.LayerNorm(32),
    lambda x: x.reshape(len(x), -1, 32)[:, :150], nn.MultiHeadAttention(32, 2, causal=True),
    nn.LSTM(32, 32), lambda pair: pair[0],
)
rng = np.random.default_rng(0)
shapes = jax.eval_shape(model.init, jax.random.key(0))
params = jax.tree.map(lambda s: np.float32(rng.normal(size=s.shape) / 5), shapes)
ctx = fnn.Context(train=True, buffers=model.init_buffers())
grad = jax.jit(jax.grad(lambda params, x: (model.run(params, ctx, x)[0] ** 2).sum()))
inputs = [np.float32(rng.normal(size=(batch, 90, 90, 3))) for batch in (1, 9)]
"""


def call(kernel, arguments, results, settings, dtype="f4"):
    arrays = [np.ones(s, bool if isinstance(s, list) else dtype) for s in arguments]
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in results]
    run = jax.jit(lambda *a: native.call(native.choice().name, kernel, results, a, settings))
    return jax.block_until_ready(run(*arrays))


@pytest.fixture
def fresh(monkeypatch):
    monkeypatch.delenv(native.VARIABLE, raising=False)
    native._choose.cache_clear()
    yield
    native._choose.cache_clear()


@WITH_KERNELS
@pytest.mark.parametrize("kernel", CALLS)
def test_a_handler_refuses_arrays_that_do_not_fit(kernel):
    arguments, results, settings = CALLS[kernel]
    assert all(np.isfinite(y).all() for y in call(kernel, arguments, results, settings))
    shapes, count = [*arguments, *results], len(arguments)
    wrong = [(arguments[1:], results, settings), (arguments, results, settings, "i4")]
    for i, shape in enumerate(shapes):
        changed = [*shapes[:i], type(shape)([*shape[:-1], 7]), *shapes[i + 1 :]]
        wrong.append((changed[:count], changed[count:], settings))
    wrong.append(([(0, *arguments[0][1:]), *arguments[1:]], results, settings))
    if any(settings):
        wrong += [(arguments, results, s) for s in (settings[:-1], [-1] * 6, [2**62] * 6)]
    for mistake in wrong:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"{kernel} kernel"):
            call(kernel, *mistake)


@WITH_KERNELS
def test_eight_threads_that_call_at_once_get_the_same_bits():
    exec(NETWORK, scope := {})
    grad, params = scope["grad"], scope["params"]
    inputs = [x * np.float32(i + 1) for i in range(8) for x in scope["inputs"]]
    expected = [jax.device_get(grad(params, x)) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        got = [*pool.map(lambda x: jax.device_get(grad(params, x)), inputs)]
    assert_identical(got, expected)


@WITH_KERNELS
@pytest.mark.thorough
def test_the_variable_turns_the_kernels_off():
    script = (
        "import jax, fnn; x = jax.numpy.ones((3, 3, 3)); "
        "print('fnn_' in jax.jit(fnn.ops.conv).lower(x, x).as_text(), fnn.ops.conv(x, x).sum())"
    )
    assert python("-c", script, env={"FNN_KERNELS": "off"}).stdout.split() == ["False", "81.0"]


def test_a_mistyped_variable_is_refused(fresh, monkeypatch):
    monkeypatch.setenv(native.VARIABLE, "of")
    with pytest.raises(fnn.Error, match="FNN_KERNELS must be on, off or"):
        native.choice()


@WITH_KERNELS
def test_a_refused_registration_leads_to_xlas_forms(fresh, monkeypatch):
    def refuse(name):
        raise jax.errors.JaxRuntimeError("XLA FFI handler registration failed")

    monkeypatch.setattr(native, "register", refuse)
    assert "registration failed" in native.choice().reason
    assert fnn.ops.conv(np.ones((3, 3, 3), "f4"), np.ones((3, 3, 3), "f4")).sum() == 81


def test_a_processor_without_avx2_gets_no_kernels(fresh, monkeypatch):
    monkeypatch.setattr(native, "instruction_sets", list)
    assert native.choice() == native.Choice(None, "they need a processor with AVX2")


@pytest.mark.skipif("FNN_REQUIRE_KERNELS" not in os.environ, reason="they are optional here")
def test_the_kernels_are_in_use_where_they_are_required():
    assert native.choice().name, native.choice().reason


def test_pickles_of_the_first_release_find_the_operations():
    homes = {"attending": "attention", "transposed": "conv_transpose", "convolution": "conv"}
    for module, name in homes.items():
        assert pickle.loads(f"cfnn.ops.{module}\n{name}\n.".encode()) is getattr(fnn.ops, name)
