"""Attention in blocks, and on cuDNN, against its formula in float64.

Without a GPU, a stand-in takes cuDNN's place. It makes JAX's own checks, has no forward mode
either, and leaves NaN wherever cuDNN promises nothing.
"""

import functools
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding

import fnn
from fnn import nn
from fnn.ops import attention, bernoulli, operation
from fnn.ops.dot_attention import cudnn, formula
from tests.ops.forms import FORMS, KERNELS, draws, using, with_gradients
from tests.support import KEY, assert_close, normal

HALF = 0.03  # of the largest value
HAS_CUDNN = cudnn.capability() >= 8
JAXS_OWN = jax.nn.dot_product_attention
CUDNN_VERSION = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"


def definition(q, k, v, mask=None, causal=False, window=None, bias=0.0, kept=1.0):
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    behind = np.arange(q.shape[-3])[:, None] - np.arange(k.shape[-3])
    shown = (abs(behind) < (window or np.inf)) & ((behind >= 0) | (not causal))
    shown = shown if mask is None else shown & mask
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) / np.sqrt(q.shape[-1]) + bias
    weights = jnp.exp(scores) * shown
    weights /= weights.sum(-1, keepdims=True) + ~shown.any(-1, keepdims=True)
    return jnp.einsum("...hqk,...khd->...qhd", weights * kept, v)


def in_float64(fn, inputs, dy):
    with jax.enable_x64():
        return with_gradients(fn, [*map(np.float64, inputs)], np.float64(dy))


def as_float32(tree):
    return jax.tree.map(np.float32, tree)


def halves(batch, queries, keys, heads=4, key_heads=2):
    shapes = [(queries, heads), (keys, key_heads), (keys, key_heads), (queries, heads)]
    arrays = [jnp.bfloat16(normal(*batch, *shape, 8, seed=i)) for i, shape in enumerate(shapes)]
    return arrays[:3], arrays[3]


@pytest.mark.thorough
@draws(8)
def test_long_sequences_give_the_formula_and_the_same_dropout(seed):
    rng = np.random.default_rng(seed)
    causal, window = seed % 2 == 0, [None, 700, 3, None][seed % 4]
    dropout, has_bias = 0.25 * (seed in (0, 1, 2, 7)), seed in (3, 6, 7)
    queries = int(rng.choice([1025, 1100] if dropout else [513, 1031]))
    keys, batch = queries if causal or window else 9, [(), (2,), (1, 1)][seed % 3]
    scores = (*batch, 2, queries, keys)
    mask = rng.random([*batch, 1, queries if seed % 3 == 1 else 1, keys]) < 0.8
    kept = np.asarray(jax.random.bernoulli(KEY, jnp.float32(1 - dropout), scores)) / (1 - dropout)
    q, dy = (normal(*batch, queries, 2, 3, seed=i) for i in (0, 1))
    inputs = [q, *(normal(*batch, keys, 1 + seed % 2, 3, seed=i) for i in (2, 3))]
    inputs += [normal(*scores)] * has_bias
    options = {"mask": mask, "causal": causal, "window": window}

    def expected(q, k, v, bias=0.0):
        return definition(q, k, v, bias=bias, kept=kept, **options)

    def attend(q, k, v, bias=None):
        return attention(q, k, v, bias=bias, dropout=dropout, dropout_key=KEY, **options)

    wanted = in_float64(expected, inputs, dy)
    for form in ["xla", *KERNELS[:1]]:
        with using(form):
            assert_close(with_gradients(attend, inputs, dy), wanted)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_nan_reaches_only_the_queries_whose_window_holds_it(form, causal):
    x = normal(1, 60, 1, 2)
    spoilt, places = np.where(np.arange(60)[:, None, None] == 50, np.nan, x), np.arange(60)
    with using(form):
        y = np.asarray(attention(x, x, spoilt, window=4, causal=causal))
    reached = (places >= (50 if causal else 47)) & (places < 54)
    assert np.isnan(y[0, reached]).all()
    assert_close(y[0, ~reached], definition(x, x, x, None, causal, 4)[0, ~reached])


def test_a_window_takes_a_constant_mask_and_explicitly_sharded_arrays():
    x, mask = normal(2, 16, 2, 4), np.ones((1, 1, 1, 1), bool)
    attend = jax.jit(lambda x: attention(x, x, x, window=6, mask=mask))
    assert_close(attend(x), expected := definition(x, x, x, window=6))
    devices = jax.devices()[:2]
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((len(devices),), ("data",), explicit, devices=devices)):
        y = attend(jax.device_put(x, jax.P("data")))
    assert_close(y, expected)


def test_a_large_scale_does_not_overflow_float16():
    q, k, v = (np.float16(normal(1, 4, 1, 64, seed=i)) for i in range(3))
    q[0, 0, 0, 0], k = 9000, k / 1000
    expected = definition(8 * np.float32(q), np.float32(k), np.float32(v))
    assert_close(np.float32(attention(q, k, v, scale=1.0)), expected, HALF)


def test_rows_from_another_kind_of_key_are_fair_and_agree_between_blocks():
    key, shape = jax.random.key(0, impl="rbg"), (2, 100, 500)
    drawn = np.asarray(bernoulli.rows(key, 0.75, shape, jnp.arange(100)))
    assert abs(drawn.mean() - 0.75) < 0.005 and abs((drawn[0] == drawn[1]).mean() - 0.625) < 0.01
    np.testing.assert_array_equal(bernoulli.rows(key, 0.75, shape, jnp.array([7])), drawn[:, 7:8])


def test_rows_of_a_mask_are_drawn_alike_beyond_32_bits_of_index():
    """JAX numbers the elements in 64 bits, so a row of the last matrix is a plain hash of those."""
    from jax.extend.random import threefry_2x32

    shape, place = (3, 50_001, 40_000), 7_372  # the index passes 2**32 within this row
    index = (2 * shape[1] + place) * shape[2] + np.arange(shape[2], dtype=np.uint64)
    assert index[0] < 2**32 < index[-1]
    words = np.concatenate([index >> 32, index & 0xFFFFFFFF]).astype(np.uint32)
    first, second = threefry_2x32(jax.random.key_data(KEY), words).reshape(2, -1)
    got = bernoulli.rows(KEY, 0.5, shape, jnp.array([place]))[2, 0]
    np.testing.assert_array_equal(got, (first ^ second) < np.uint32(2**31))


LAYERS = {
    "bare": {},
    "causal": {"causal": True, "kv_heads": 1},
    "window": {"causal": True, "window": 1024},
    "dropout": {"causal": True, "dropout": 0.1},
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("dtype", "form"), [("float32", FORMS[-1]), ("bfloat16", "xla")])
def test_twice_the_length_takes_about_twice_the_memory(name, dtype, form):
    layer = nn.MultiHeadAttention(32, 2, **LAYERS[name])
    params = jax.eval_shape(layer.init, KEY)

    def loss(params, x, real):
        return layer.run(params, fnn.Context(train=True, key=KEY), x, key_mask=real)[0].sum()

    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((2, length, 32), dtype)
        real = jax.ShapeDtypeStruct((2, length), bool)
        with using(form):
            step = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(params, x, real)
        return step.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8192) <= 2.5 * temporary_bytes(4096)


def check_that_jax_takes(qkv, arrays, **options):
    """Trace JAX's own call and its gradient, which make all of its checks."""

    def total(qkv, arrays):
        return JAXS_OWN(*qkv, **arrays, **options).astype("f4").sum()

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (qkv, arrays))
    with mock.patch(CUDNN_VERSION, return_value=91800), ThreadPoolExecutor(1) as outside_any_mesh:
        outside_any_mesh.submit(jax.eval_shape, jax.grad(total), *shapes).result()


def stand_in(calls, q, k, v, *, implementation, is_causal, local_window_size, mask=None, **lengths):
    assert implementation == "cudnn" and (is_causal or local_window_size is None)
    options = {"is_causal": is_causal, "local_window_size": local_window_size}
    check_that_jax_takes((q, k, v), {"mask": mask, **lengths}, implementation="cudnn", **options)
    calls.append({"batch": len(q), "heads": q.shape[2], "bias": mask is not None})

    def real(x, name):
        counts = lengths.get(name)
        counts = jnp.full(len(x), x.shape[1], jnp.int32) if counts is None else counts
        assert (counts.shape, counts.dtype) == ((len(x),), jnp.int32)
        return (jnp.arange(x.shape[1]) < counts[:, None])[..., None, None]

    def weighted(q, k, v, queries, keys, mask):
        behind = np.arange(q.shape[1])[:, None] - np.arange(k.shape[1])
        shown = keys[:, None, None, :, 0, 0] & ((behind >= 0) | (not is_causal))
        shown &= behind <= (local_window_size or [np.inf])[0]
        shown = shown if mask is None else shown & mask
        blind = ~shown.any(-1, keepdims=True).swapaxes(1, 2)
        y = definition(*(x.astype(jnp.float32) for x in (q, k, v)), shown).astype(q.dtype)
        return jnp.where(queries, y * jnp.where(blind & queries, jnp.nan, 1), jnp.nan)

    def backward(inputs, dy):
        *qkv, queries, keys, mask = inputs
        grads = jax.vjp(lambda *qkv: weighted(*qkv, queries, keys, mask), *qkv)[1](dy)
        pairs = zip(grads, (queries, keys, keys), strict=True)
        return *(jnp.where(where, grad, jnp.nan) for grad, where in pairs), None, None, None

    fused = jax.custom_vjp(weighted)
    fused.defvjp(lambda *inputs: (weighted(*inputs), inputs), backward)
    return fused(q, k, v, real(q, "query_seq_lengths"), real(k, "key_value_seq_lengths"), mask)


@pytest.fixture
def calls(monkeypatch):
    """What cuDNN is called with. Without a GPU, programs are lowered as if for one."""
    seen = []

    def spy(q, *rest, mask=None, **options):
        seen.append({"batch": len(q), "heads": q.shape[2], "bias": mask is not None})
        return JAXS_OWN(q, *rest, mask=mask, **options)

    def lower_as(platform):
        rule = functools.partial(operation._lower, platform=platform)
        mlir.register_lowering(operation._primitive(), rule, jax.default_backend())

    if HAS_CUDNN:
        monkeypatch.setattr(jax.nn, "dot_product_attention", spy)
        jax.clear_caches()
        yield seen
        return
    if jax.default_backend() != "cpu":
        pytest.skip("needs cuDNN, or the CPU for its stand-in")
    monkeypatch.setattr(jax.nn, "dot_product_attention", functools.partial(stand_in, seen))
    monkeypatch.setattr(cudnn, "capability", lambda: 9.0)
    monkeypatch.setattr(cudnn, "_passes_trial", lambda *kind: True)
    lower_as("cuda")
    yield seen
    lower_as("cpu")


PLACES = np.arange(37)
KEY_MASKS = {
    "none": None,
    "right": np.array([PLACES < 37, PLACES < 11, PLACES < 1, PLACES < 0]),
    "both sides": np.array([PLACES >= 36, PLACES >= 9, abs(PLACES - 14) < 6, PLACES >= 0]),
    "gaps": np.array([PLACES % 3 > 0, PLACES >= 9, PLACES != 20, PLACES < 0]),
    "shared": np.array([PLACES >= 5]),
}


@pytest.mark.parametrize("name", KEY_MASKS)
@pytest.mark.parametrize("band", [{}, {"causal": True}, {"causal": True, "window": 5}], ids=str)
def test_half_precision_goes_to_cudnn_with_lengths_in_place_of_a_bias(name, band, calls):
    mask = None if KEY_MASKS[name] is None else KEY_MASKS[name][:, None, None]
    inputs, dy = halves((4,), 37 if band else 6, 37)
    got = with_gradients(functools.partial(attention, mask=mask, **band), inputs, dy)
    wanted = in_float64(functools.partial(definition, mask=mask, **band), inputs, dy)
    assert_close(as_float32(got), wanted, HALF)
    assert calls and not any(call["bias"] for call in calls)


@pytest.mark.parametrize("batch", [(), (2, 3)])
@pytest.mark.parametrize("algorithm", ["auto", "cudnn"])
def test_a_mask_with_rows_is_a_bias_only_on_request_at_any_length(batch, algorithm, calls):
    inputs, dy = halves(batch, 7, 7)
    mask = np.random.default_rng(0).random((*batch, 1, 7, 7)) < 0.5
    options = {"mask": mask, "causal": True}
    got = with_gradients(functools.partial(attention, algorithm=algorithm, **options), inputs, dy)
    wanted = in_float64(functools.partial(definition, **options), inputs, dy)
    assert_close(as_float32(got), wanted, HALF)
    assert {call["bias"] for call in calls} == ({True} if algorithm == "cudnn" else set())


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones((1, 4, 1, 8), "f4"), {}, "bfloat16 or float16; got float32"),
        (np.ones((1, 4, 1, 12), jnp.bfloat16), {}, "a multiple of 8"),
        (np.ones((1, 4, 1, 264), jnp.bfloat16), {}, "at most (128|256); got 264"),
        (np.ones((1, 4, 1, 8), jnp.bfloat16), {"window": 2}, "causal=True for a window"),
        (np.ones((1, 4, 1, 8), jnp.bfloat16), {"bias": np.zeros((1, 1, 4, 4))}, "no dropout or"),
    ],
)
def test_what_cudnn_cannot_take_is_named_on_request_and_else_computed(x, options, message, calls):
    with pytest.raises(fnn.ArgumentError, match=message):
        attention(x, x, x, algorithm="cudnn", **options)
    assert_close(np.float32(attention(x, x, x, **options)), np.ones(x.shape), HALF)
    assert calls == []


def causal(q, k, v):
    return attention(q, k, v, causal=True)


def squared(attend):
    return lambda q, k, v: (attend(q, k, v).astype(jnp.float32) ** 2).sum()


TRANSFORMS = {
    "jvp": lambda f, *x: jax.jvp(f, x, x),
    "second derivative": lambda f, *x: jax.jvp(jax.grad(squared(f)), x, x),
    "vmap": lambda f, q, k, v: jax.vmap(f, (1, None, None))(jnp.stack([q, -q], 1), k, v),
    "vmap of grad": lambda f, *x: jax.vmap(jax.grad(squared(f), (0, 1, 2)))(*x),
    "grad of vmap": lambda f, *x: jax.grad(squared(jax.vmap(f)), (0, 1, 2))(*x),
    "checkpoint": lambda f, *x: jax.grad(squared(jax.checkpoint(f)), (0, 1, 2))(*x),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_transform_works_where_cudnn_is_used(name, calls, monkeypatch):
    monkeypatch.setattr(operation, "is_tuned", lambda: False)  # as on a GPU
    (inputs, _), transform = halves((2,), 9, 9), TRANSFORMS[name]
    got = jax.jit(functools.partial(transform, causal))(*inputs)
    wanted = transform(functools.partial(definition, causal=True), *map(jnp.float32, inputs))
    assert_close(as_float32(got), wanted, HALF)
    assert calls


def test_exports_and_plain_keep_the_portable_form(calls):
    inputs, _ = halves((2,), 10, 10)
    exported = jax.export.export(jax.jit(causal), platforms=["cpu", "cuda"])(*inputs)
    assert "custom_call" not in exported.mlir_module()
    with fnn.ops.plain():
        assert "fnn_operation" not in str(jax.make_jaxpr(causal)(*inputs))
    assert calls == []


NEEDS_FOUR = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


@pytest.mark.thorough
@NEEDS_FOUR
@pytest.mark.parametrize(
    ("shape", "batch", "share"), [((4, 1), 4, (1, 4)), ((2, 2), 4, (2, 2)), ((4, 1), 3, (3, 4))]
)
def test_each_device_gives_cudnn_its_own_examples_heads_and_lengths(shape, batch, share, calls):
    mesh = Mesh(np.reshape(jax.devices()[:4], shape), ("data", "model"))
    (inputs, dy), mask = halves((batch,), 37, 37), KEY_MASKS["both sides"][:batch, None, None]
    placed = jax.device_put(inputs, NamedSharding(mesh, jax.P()))
    got = with_gradients(functools.partial(attention, mask=mask, causal=True), placed, dy)
    wanted = in_float64(functools.partial(definition, mask=mask, causal=True), inputs, dy)
    assert_close(as_float32(got), wanted, HALF)
    assert {(call["batch"], call["heads"]) for call in calls} == {share}


@NEEDS_FOUR
@pytest.mark.parametrize("shared", [False, True])
def test_under_shard_map_cudnn_is_used_unless_a_gradient_needs_a_sum(shared, calls):
    (q, k, v), dy = halves((4,), 11, 11)
    inputs = (q, k[:1], v[:1]) if shared else (q, k, v)
    mesh, rows = Mesh(jax.devices()[:4], "data"), jax.P("data")
    specs = rows, *[jax.P() if shared else rows] * 2
    mapped = jax.shard_map(causal, mesh=mesh, in_specs=specs, out_specs=rows)

    def expected(q, *kv):
        return definition(q, *(jnp.broadcast_to(x, k.shape) for x in kv), causal=True)

    assert_close(
        as_float32(with_gradients(mapped, inputs, dy)), in_float64(expected, inputs, dy), HALF
    )
    assert bool(calls) != shared


@pytest.mark.skipif(HAS_CUDNN, reason="the tests above run it")
@pytest.mark.parametrize(("devices", "length"), [(1, 4096), (4, 4095)])
def test_jax_lowers_it_to_cudnn_and_nothing_is_as_large_as_the_scores(devices, length, monkeypatch):
    monkeypatch.setattr(cudnn, "capability", lambda: 9.0)
    monkeypatch.setattr(cudnn, "_passes_trial", lambda *kind: True)
    split = NamedSharding(Mesh(jax.devices()[:devices], "data"), jax.P("data"))
    x = jax.ShapeDtypeStruct((8, length, 256), jnp.bfloat16, sharding=split)
    layer = nn.MultiHeadAttention(256, 4, causal=True)
    grad = jax.grad(lambda params, x, real: layer.apply(params, x, key_mask=real).sum())
    traced = jax.jit(grad).trace(jax.eval_shape(layer.init, KEY), x, np.ones((8, length), bool))
    with mock.patch(CUDNN_VERSION, return_value=91800):
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    targets = set(re.findall(r'custom_call @"?__cudnn\$(\w+)', text))
    assert targets == {"fmhaSoftmax", "fmhaSoftmaxBackward"}
    assert "PADDING_CAUSAL" in text and not re.search("409.x409", text)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="replaces cuDNN")
@pytest.mark.parametrize(
    ("fused", "warning"),
    [
        (functools.partial(stand_in, []), None),
        (lambda q, k, v, **options: 1.5 * stand_in([], q, k, v, **options), "is off by 50%"),
        (mock.Mock(side_effect=RuntimeError("no engine\nin detail")), "slower: no engine$"),
    ],
)
def test_cudnn_is_tried_once_and_passed_over_if_it_fails(fused, warning, monkeypatch, recwarn):
    monkeypatch.setattr(jax.nn, "dot_product_attention", fused)
    monkeypatch.setattr(cudnn, "capability", lambda: 9.0)
    monkeypatch.setattr(cudnn, "gpus", jax.local_devices)
    monkeypatch.setattr(cudnn, "_passes_trial", functools.cache(cudnn._passes_trial.__wrapped__))
    (inputs, _), mask = halves((4,), 37, 37), KEY_MASKS["right"][:, None, None]
    for _ in range(2):
        trace = jax.make_jaxpr(lambda *qkv: attention(*qkv, mask=mask, causal=True))(*inputs)
    assert ("on_cudnn=True" in str(trace)) == (warning is None)
    assert [bool(re.search(warning, str(w.message))) for w in recwarn] == [True] * bool(warning)


@pytest.mark.skipif(HAS_CUDNN, reason="there is a GPU")
def test_asking_for_cudnn_without_a_gpu_raises_except_in_an_exported_program():
    fused, plain = (nn.MultiHeadAttention(16, 2, algorithm=name) for name in ("cudnn", "auto"))
    params, x = plain.init(KEY), normal(2, 5, 16)
    for given in (x, jnp.bfloat16(x)):
        with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
            fused.apply(params, given)
    assert_close(fnn.export.inference(fused, params, x)(x), plain.apply(params, x))


@pytest.mark.thorough
def test_a_long_sequence_is_exported_with_a_fixed_or_a_free_length():
    layer = nn.MultiHeadAttention(4, 1, causal=True, window=40)
    params, x = layer.init(KEY), normal(2, formula.BLOCK + 3, 4)
    for free_axes in (None, {1: "time"}):
        program = fnn.export.inference(layer, params, x, free_axes=free_axes)
        assert_close(program(x), layer.apply(params, x))
