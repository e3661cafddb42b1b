"""Each operation with a kernel is still plain JAX: transforms, shardings, exports and modes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import fnn
from fnn.ops import normalization, operation, recurrence
from tests.ops.forms import ON_CPU, WITH_KERNELS, kernels_in, using
from tests.support import assert_close, normal


def recur(x, w):
    given, real = jnp.tile(x.swapaxes(0, 1), w.shape[1] // 2), jnp.ones(x.shape[1::-1], bool)
    state = [x[:, 0]] * (w.shape[1] // 2 - 2)
    return recurrence.recur(w, w[0], given, real, state, False)[0].swapaxes(0, 1)


def attend(x, w):
    heads = x[:, :, None]
    return fnn.ops.attention(heads, heads * w, heads, mask=np.tri(4, dtype=bool)[None, None])


# Functions of an input of (batch, 4, 2), and the shape of a weight.
OPERATIONS = {
    "conv": (lambda x, w: fnn.ops.conv(x, w, padding=1), (3, 2, 2)),
    "transposed": (lambda x, w: fnn.ops.conv_transpose(x, w, stride=2, groups=2), (3, 1, 4)),
    "max_pool": (lambda x, w: fnn.ops.max_pool(x * w, 2, padding=1), (2,)),
    "batch_norm": (lambda x, w: normalization.batch_norm(x, w, -w, 0.1)[0], (2,)),
    "layer_norm": (lambda x, w: normalization.layer_norm(x, w, -w, 1.0), (2,)),
    "attention": (attend, (2,)),
    "lstm": (recur, (2, 8)),
    "gru": (recur, (2, 6)),
}


@pytest.fixture(params=OPERATIONS)
def problem(request):
    fn, shape = OPERATIONS[request.param]
    return lambda x, w: jnp.sin(fn(x, w)).sum(), normal(4, 4, 2), normal(*shape) / 2


def plainly(fn, *inputs):
    with fnn.ops.plain():
        return jax.jit(fn)(*inputs)


def primitives(jaxpr):
    found = {eqn.primitive.name for eqn in jaxpr.eqns}
    for eqn in jaxpr.eqns:
        for value in [*eqn.params.values(), *eqn.params.get("branches", ())]:
            if hasattr(value, "eqns"):
                found |= primitives(value)
    return found


@pytest.mark.thorough
def test_derivatives_of_any_order(problem):
    loss, x, w = problem
    grad = jax.grad(loss, (0, 1))

    def everything(x, w):
        back = jax.vjp(lambda w: loss(x, w)[None], w)[1]
        return (
            jax.jvp(loss, (x, w), (x / 2, w**2)),
            jax.hessian(loss, 1)(x, w),
            jax.grad(lambda x: (grad(x, w)[1] ** 2).sum())(x),
            jax.grad(lambda x: jax.jvp(loss, (x, w), (x, w))[1])(x),
            jax.linear_transpose(back, jnp.ones(1))((w,)),
        )

    assert_close(jax.jit(everything)(x, w), plainly(everything, x, w))


@pytest.mark.thorough
def test_maps_and_loops(problem, monkeypatch):
    monkeypatch.setattr(operation, "_LEAST_SLICE", 0)
    loss, x, w = problem
    grad = jax.grad(loss, (0, 1))

    def everything(x, w):
        xs, ws = jnp.stack([x, -2 * x], 1), jnp.stack([w, w / 3])
        return (
            jax.vmap(grad, (1, None))(xs, w),
            jax.vmap(jax.vmap(loss, (1, None)), (None, 0))(xs, ws),
            jax.grad(lambda *both: jax.vmap(loss, (None, 0))(*both).prod(), (0, 1))(x, ws),
            jax.grad(lambda w: jax.vmap(loss, (1, None))(xs, w).prod())(w),
            jax.grad(lambda x: jax.lax.map(jax.checkpoint(lambda w: loss(x, w)), ws).sum())(x),
        )

    assert_close(jax.jit(everything)(x, w), plainly(everything, x, w))


@pytest.mark.thorough
@WITH_KERNELS
def test_one_cpu_gets_kernels_and_everything_else_gets_xlas_forms(problem):
    loss, x, w = problem
    grad, mesh = jax.grad(loss, (0, 1)), Mesh(jax.devices(), "data")
    expected, split = plainly(grad, x, w), NamedSharding(mesh, PartitionSpec("data"))
    assert kernels_in(grad, x, w) >= 2
    assert kernels_in(grad, x, w, in_shardings=(split, None)) == 0
    assert kernels_in(grad, jnp.bfloat16(x), jnp.bfloat16(w)) == 0
    with using("xla"):
        assert kernels_in(grad, x, w) == 0
    assert_close(jax.jit(grad)(jax.device_put(x, split), w), expected)

    free = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4, 2"), x.dtype)
    exported = jax.export.export(jax.jit(grad), platforms=["cpu", "cuda"])(free, w)
    assert "@fnn_" not in exported.mlir_module()
    assert_close(exported.call(x, w), expected)
    for platform in ("cuda", "tpu"):
        text = jax.jit(grad).trace(x, w).lower(lowering_platforms=(platform,)).as_text()
        assert not re.search("custom_call|optimization_barrier", text)


def test_plain_traces_stock_primitives_and_no_trace_leaks_across_it(problem):
    loss, x, w = problem
    jitted = jax.jit(jax.grad(loss))
    before = primitives(jitted.trace(x, w).jaxpr)
    with fnn.ops.plain():
        inside = primitives(jitted.trace(x, w).jaxpr)
    assert not [name for name in inside if re.search("fnn|custom|barrier|platform", name)]
    assert primitives(jitted.trace(x, w).jaxpr) == before
    assert ("fnn_operation" in before) == (jax.default_backend() == "cpu")


@pytest.mark.parametrize("name", ["conv", "max_pool", "layer_norm", "attention"])
def test_gradients_are_summed_over_devices_under_shard_map(name):
    fn, shape = OPERATIONS[name]

    def loss(w, x):
        return jnp.sin(fn(x, w)).sum()

    mapped = jax.shard_map(
        lambda w, x: jax.lax.psum(loss(w, x), "data"),
        mesh=Mesh(jax.devices()[:4], "data"),
        in_specs=(PartitionSpec(), PartitionSpec("data")),
        out_specs=PartitionSpec(),
    )
    w, x = normal(*shape), normal(4, 4, 2)
    assert_close(jax.jit(jax.grad(mapped))(w, x), plainly(jax.grad(loss), w, x))


def test_an_explicit_sharding_is_kept():
    mesh = Mesh(jax.devices()[:4], "data", axis_types=(AxisType.Explicit,))
    x, w = normal(4, 4, 2), normal(3, 2, 2)
    with jax.set_mesh(mesh):
        y = jax.jit(fnn.ops.conv)(jax.device_put(x, PartitionSpec("data")), w)
    assert y.sharding.spec[0] == "data"
    assert_close(y, plainly(fnn.ops.conv, x, w))


def test_it_works_with_jit_disabled():
    x, w = normal(2, 4, 2), normal(3, 2, 2)
    grad = jax.grad(lambda w: fnn.ops.conv(x, w).sum())
    with jax.disable_jit():
        got = grad(w)
    assert_close(got, plainly(grad, w))


def test_the_precision_of_a_trace_reaches_an_accelerator():
    def precise(x, w):
        with jax.default_matmul_precision("highest"):
            return fnn.ops.conv(x, w).sum()

    traced = jax.jit(jax.value_and_grad(precise, (0, 1))).trace(normal(2, 4, 2), normal(3, 2, 2))
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    assert {"HIGHEST" in line for line in lines if "stablehlo.convolution" in line} == {True}


@ON_CPU
@pytest.mark.parametrize("stride", [1, 2])
def test_without_kernels_every_convolution_in_a_loop_is_channels_last(stride):
    """Any other layout is 8 to 100 times slower there."""

    def step(inputs, _):
        conv = functools.partial(fnn.ops.conv, stride=stride, padding=1)
        return jax.grad(lambda inputs: jnp.sin(conv(*inputs)).sum())(inputs), None

    with using("xla"):
        loop = jax.jit(lambda *inputs: jax.lax.scan(step, inputs, length=3))
        text = loop.lower(normal(4, 12, 12, 16), normal(3, 3, 16, 16)).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", text)) == {"b01f_01io->b01f"}


def test_float64_that_is_enabled_only_inside_a_jitted_function_stays_float64():
    @jax.jit
    def differences(x):
        with jax.enable_x64():
            w = jnp.array([-1.0, 1.0]).reshape(2, 1, 1)
            return fnn.ops.conv(x.astype("float64") + 1e9, w).astype("float32")

    assert differences(jnp.arange(4.0).reshape(1, 4, 1)).ravel().tolist() == [1, 1, 1]


def test_a_losss_gradient_is_stock_under_plain_too():
    grad = jax.jit(jax.grad(lambda x: fnn.losses.cross_entropy(x, np.arange(2)).sum()))
    expected = grad(normal(2, 3))
    with fnn.ops.plain():
        assert not [p for p in primitives(grad.trace(normal(2, 3)).jaxpr) if "fnn" in p]
        assert_close(grad(normal(2, 3)), expected)


def test_masks_and_lengths_do_not_trip_debug_nans_on_clean_data():
    x, gru = normal(1, 4, 1, 2), fnn.nn.GRU(2, 2)
    params = gru.init(jax.random.key(0))
    with jax.debug_nans(True), jax.disable_jit():
        assert np.isfinite(fnn.ops.attention(x, x, x, causal=True)).all()
        assert np.isfinite(gru.apply(params, x[:, :, 0], lengths=np.array([2]))[0]).all()
