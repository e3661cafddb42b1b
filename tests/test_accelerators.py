"""Nothing that is tuned for the CPU reaches a program for a GPU or a TPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import fnn
from fnn import nn
from fnn.models.hub.loading import FAMILIES
from tests.support import KEY, normal
from tests.zoo import CHECKPOINTS, READY, inputs_of

OPTIMIZER = optax.adam(1e-3)
FOR_THE_CPU = "custom_call @fnn_|optimization_barrier"


def objective(model, batch):
    inputs, keywords = batch
    outputs = jax.tree.leaves(model(*inputs, **keywords))
    return {"loss": sum((y.astype(jnp.float32) ** 2).mean() for y in outputs)}


def step_of(model):
    state = jax.eval_shape(functools.partial(fnn.TrainState.create, model, OPTIMIZER), KEY)
    return jax.jit(fnn.make_step(model, objective, OPTIMIZER)), state


def for_accelerators(fn, *inputs):
    traced = jax.jit(fn).trace(*inputs)
    return [traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "tpu")]


def test_every_ready_model_is_among_these():
    classes = {name for name in fnn.models.__all__ if name[0].isupper()}
    assert classes <= {type(model).__name__ for model in READY.values()}
    readers = {FAMILIES[kind][1] for kind in ["gpt2", "resnet18", *dict(CHECKPOINTS.values())]}
    assert readers == {read for _, read in FAMILIES.values()}


QUICK = "LeNet", "GPT2", "MistralForCausalLM"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in READY]
)
def test_a_models_step_holds_no_kernel_or_barrier_of_the_cpu(name):
    for text in for_accelerators(*step_of(READY[name]), inputs_of(name)):
        assert not re.search(FOR_THE_CPU, text)
        if name.startswith(("ResNet", "LeNet")):  # the only products are the last layer's
            assert "stablehlo.convolution" in text and text.count("stablehlo.dot_general") == 3


LAYERS = nn.Sequential(
    nn.Conv1d(4, 8, 3, groups=4, padding=1),
    nn.MaxPool1d(2),
    nn.ConvTranspose1d(8, 4, 2, stride=2),
    nn.AvgPool1d(2),
    nn.LayerNorm(4),
    nn.LSTM(4, 4),
    lambda both: both[0],
    nn.GRU(4, 4),
    lambda both: both[0],
)


def loss(params, x):
    return (LAYERS.apply(params, x) ** 2).sum()


def per_device(params, x):
    mesh = Mesh(jax.devices()[:1], "data")
    total = jax.shard_map(
        lambda params, x: jax.lax.psum(loss(params, x), "data"),
        mesh=mesh,
        in_specs=(jax.P(), jax.P("data")),
        out_specs=jax.P(),
    )
    return jax.grad(total)(params, x)


@pytest.mark.parametrize(
    "fn",
    [jax.grad(loss), per_device, lambda p, x: jax.jvp(lambda p: jax.grad(loss)(p, x), [p], [p])],
    ids=["gradient", "shard_map", "second derivative"],
)
def test_no_transform_brings_a_form_for_the_cpu_along(fn):
    inputs = jax.eval_shape(LAYERS.init, KEY), normal(2, 8, 4)
    for text in for_accelerators(fn, *inputs):
        assert not re.search(FOR_THE_CPU, text)
        assert "feature_group_count = 4" in text and "feature_group_count = 8" not in text
    if jax.default_backend() == "cpu":
        assert re.search(FOR_THE_CPU, jax.jit(fn).lower(*inputs).as_text())


@pytest.mark.parametrize("seed", range(6))
def test_integers_are_convolved_exactly_and_without_cudnn(seed):
    rng = np.random.default_rng(seed)
    rank, groups = 1 + seed % 3, 1 + seed // 3
    conv = fnn.ops.conv_transpose if seed % 2 else fnn.ops.conv
    options = {name: rng.integers(1, 3, rank).tolist() for name in ("stride", "dilation")}
    conv = functools.partial(conv, padding=[(1, 2)] * rank, groups=groups, **options)
    x = rng.integers(-5000, 5000, (2, *rng.integers(5, 8, rank), 2 * groups), np.int32)
    w = rng.integers(-5000, 5000, (*rng.integers(1, 4, rank), 2, 3 * groups), np.int32)
    with jax.enable_x64(), fnn.ops.plain():
        exact = np.asarray(conv(np.float64(x), np.float64(w)))
    got = jax.jit(conv)(x, w)
    assert got.dtype == np.int32
    np.testing.assert_array_equal(got, exact)
    assert "stablehlo.convolution" not in for_accelerators(conv, x, w)[0]
