"""The hand-written backward passes against JAX's own derivatives of the plain forms."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import fnn
from fnn.ops import recurrence, standardizing
from tests.support import assert_close, normal


def derivatives(fn, *inputs):
    def loss(*inputs):
        return sum(jnp.sin(y + i).sum() for i, y in enumerate(fn(*inputs)))

    def everything(first, *rest):
        grad, pair = jax.grad(loss, range(len(inputs))), jnp.stack([first, -first / 2])
        return (
            grad(first, *rest),
            jax.jvp(loss, (first, *rest), (first, *rest)),
            jax.hessian(loss)(first, *rest),
            jax.grad(lambda x: (grad(x, *rest)[1] ** 2).sum())(first),
            jax.vmap(lambda x: grad(x, *rest))(pair),
            jax.grad(lambda xs: jax.vmap(lambda x: loss(x, *rest))(xs).sum())(pair),
        )

    with jax.enable_x64():
        return jax.jit(everything)(*map(np.float64, inputs))


@pytest.mark.parametrize("shape", [(5, 2), (2, 6, 2), (2, 11, 1, 2)])
def test_batch_norm(shape):
    inputs = normal(*shape), normal(2), normal(2, seed=1)
    tuned, plain = (
        functools.partial(f, eps=1e-3) for f in (standardizing.batch_norm, standardizing.plain)
    )
    assert_close(derivatives(tuned, *inputs), derivatives(plain, *inputs), 1e-9)


@pytest.mark.parametrize("shape", [(3,), (2, 2, 3)])
def test_layer_norm(shape):
    def tuned(x, weight, bias):
        return [standardizing.layer_norm(x, weight, bias, 1e-3)]

    def plain(x, weight, bias):
        centred = x - x.mean(-1, keepdims=True)
        return [centred / jnp.sqrt(x.var(-1, keepdims=True) + 1e-3) * weight + bias]

    inputs = normal(*shape), normal(3, seed=1), normal(3, seed=2)
    assert_close(derivatives(tuned, *inputs), derivatives(plain, *inputs), 1e-9)


@pytest.mark.parametrize(
    ("cell", "reverse", "batch"),
    [(fnn.nn.GRUCell, False, 33), (fnn.nn.GRUCell, True, 2), (fnn.nn.LSTMCell, True, 2)],
)
def test_recurrence(cell, reverse, batch):
    real = np.arange(4)[:, None, None] < 4 - np.arange(batch)[:, None] % 3

    def tuned(weight, bias, gates, *state):
        return recurrence.hoisted(
            cell._update, cell._summed, weight, bias, gates, real, state, reverse
        )

    def plain(weight, bias, gates, *state):
        outputs = [None] * len(gates)
        for t in sorted(range(len(gates)), reverse=reverse):
            after = cell._update(gates[t], state[0] @ weight + bias, state)
            state = [jnp.where(real[t], new, old) for new, old in zip(after, state, strict=True)]
            outputs[t] = state[0]
        return [jnp.stack(outputs), *state]

    width, state = 2 * cell._gates, [normal(batch, 2, seed=i) for i in range(cell._parts)]
    inputs = normal(2, width), normal(width), normal(4, batch, width), *state
    assert_close(derivatives(tuned, *inputs), derivatives(plain, *inputs), 1e-9)


def test_a_tuned_convolution_has_its_gradient_under_shard_map():
    def loss(w, x):
        return jnp.sin(fnn.ops.conv(x, w)).sum()

    def summed(w, x):
        return jax.lax.psum(loss(w, x), "devices")

    mesh, whole = Mesh(jax.devices()[:1], "devices"), PartitionSpec()
    mapped = jax.shard_map(
        summed, mesh=mesh, in_specs=(whole, PartitionSpec("devices")), out_specs=whole
    )
    w, x = normal(3, 3, 16, 4) / 9, normal(2, 5, 5, 16)
    assert_close(jax.jit(jax.grad(mapped))(w, x), jax.jit(jax.grad(loss))(w, x))


@pytest.mark.parametrize("layer", [fnn.nn.LSTM(8, 8), fnn.nn.GRU(8, 8)], ids=["lstm", "gru"])
def test_no_step_of_a_recurrence_copies_all_the_steps(layer):
    gradient = jax.jit(jax.grad(lambda params, x: layer.apply(params, x)[0].sum()))
    text = gradient.lower(layer.init(jax.random.key(0)), normal(4, 37, 8)).compile().as_text()
    names = re.findall(r"body=(%[\w.]+)", text)
    bodies = [part for part in text.split("\n\n") if part.partition(" ")[0] in names]
    assert len(bodies) == 2
    assert not re.findall(r"= f32\[37,4,\d+\]\S* copy\(", "".join(bodies))
