"""Norms, attention and recurrences in each form, against their formulas in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.ops import normalization, recurrence
from tests.ops.forms import FORMS, KERNELS, draws, using, with_gradients
from tests.support import KEY, assert_close, normal

WIDTHS = [1, 3, 4, 7, 8, 9, 15, 16, 17, 25, 33, 64, 65, 130]


def check(fn, formula, inputs, seed):
    with jax.enable_x64():
        wide = jax.tree.map(np.float64, inputs)
        dy = jax.tree.map(lambda y: normal(*y.shape), jax.eval_shape(formula, *wide))
        expected = with_gradients(formula, wide, jax.tree.map(np.float64, dy))
    for form in FORMS if seed < 3 else KERNELS:
        with using(form):
            got = with_gradients(fn, inputs, dy)
        assert_close(got, expected)


@draws(10)
@pytest.mark.parametrize("over", ["batch", "layer"])
def test_norms(over, seed):
    rng = np.random.default_rng(seed)
    width = WIDTHS[over == "layer" :][seed * 3 % 13]
    rows = [(3,), (31,), (3, 11), (5, 9, 30), (9000,), (3,) if over == "batch" else ()][seed % 6]
    x = normal(*rows, width) * 2 + np.float32(rng.normal(size=width))

    def formula(x, weight, bias):
        axes = tuple(range(x.ndim - 1)) if over == "batch" else -1
        y = (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + 0.1)
        return (
            [y * weight + bias, x.mean(axes), x.var(axes)] if over == "batch" else y * weight + bias
        )

    norm = getattr(normalization, f"{over}_norm")
    check(
        lambda *inputs: norm(*inputs, 0.1),
        formula,
        (x, normal(width), -normal(width, 1)[:, 0]),
        seed,
    )


@pytest.mark.parametrize("form", KERNELS)
def test_batch_statistics_survive_a_large_mean_and_an_outlier_in_the_first_row(form):
    x = normal(100_000, 2) + np.float32([10_000, 0])
    x[0, 1] = 1e4
    with using(form):
        _, mean, var = normalization.batch_norm(x, normal(2), normal(2), 1e-5)
    np.testing.assert_allclose(mean, np.float64(x).mean(0), 1e-5)
    np.testing.assert_allclose(var, np.float64(x).var(0), 1e-5)


@draws(12)
def test_attention(seed):
    rng = np.random.default_rng(seed)
    queries, keys = rng.choice([4, 7, 16, 17, 47, 48, 49, 100, 300], 2)
    causal, dropout = seed % 2 == 0, 0.25 * (seed % 3 == 0)
    keys, batch = queries if causal else rng.choice([keys, keys, 2]), [(1,), (3,), (2, 2)][seed % 3]
    key_heads, sharers, size = rng.integers(1, 3), rng.integers(1, 3), rng.choice(WIDTHS[:-1])
    scores = (*batch, key_heads * sharers, queries, keys)
    mask = (
        rng.random([n if rng.random() < 0.7 else 1 for n in scores]) < 0.8 if seed % 4 < 3 else None
    )
    kept = np.asarray(jax.random.bernoulli(KEY, jnp.float32(1 - dropout), scores))
    shown = np.broadcast_to(True if mask is None else mask, scores)
    shown = np.tril(shown) if causal else shown

    def formula(q, k, v):
        k, v = (jnp.repeat(x, sharers, -2) for x in (k, v))
        weights = jnp.exp(jnp.einsum("...qhd,...khd->...hqk", q, k) / np.sqrt(size)) * shown
        weights /= weights.sum(-1, keepdims=True) + ~shown.any(-1, keepdims=True)
        return jnp.einsum("...hqk,...khd->...qhd", weights * kept / (1 - dropout), v)

    def attend(*qkv):
        return fnn.ops.attention(*qkv, mask=mask, causal=causal, dropout=dropout, dropout_key=KEY)

    k, v = (normal(*batch, keys, key_heads, size, seed=i) for i in (1, 2))
    check(attend, formula, (normal(*batch, queries, key_heads * sharers, size), k, v), seed)


@draws(12)
def test_recurrences(seed):
    rng = np.random.default_rng(seed)
    is_lstm, reverse = seed % 2 == 0, seed % 4 > 1
    steps, batch = rng.choice([1, 2, 9]), rng.choice([1, 2, 5, 13, 50])
    n = rng.choice(WIDTHS)
    if seed > 9:  # threads share each product
        batch, n = 1, 330
    width, real = (3 + is_lstm) * n, rng.random((steps, batch)) < 0.8
    real[0, 0] = True

    def formula(weight, bias, given, state):
        def step(state, now):
            x, h = (
                jnp.split(share, 3 + is_lstm, -1) for share in (now[0], state[0] @ weight + bias)
            )
            gates = [1 / (1 + jnp.exp(-a - b)) for a, b in zip(x, h, strict=True)]
            if is_lstm:
                c = gates[1] * state[1] + gates[0] * jnp.tanh(x[2] + h[2])
                after = [gates[3] * jnp.tanh(c), c]
            else:
                after = [gates[1] * state[0] + (1 - gates[1]) * jnp.tanh(x[2] + gates[0] * h[2])]
            after = [jnp.where(now[1], a, b) for a, b in zip(after, state, strict=True)]
            return after, after[0]

        return jax.lax.scan(step, state, (given, real[..., None]), reverse=reverse)[::-1]

    def recur(weight, bias, given, state):
        return recurrence.recur(weight, bias, given, real, state, reverse)

    state = [normal(batch, n, seed=i) for i in range(1 + is_lstm)]
    weight = normal(n, width) / np.float32(n**0.5)
    check(recur, formula, (weight, normal(width), normal(steps, batch, width), state), seed)


@pytest.mark.parametrize("form", KERNELS)
def test_the_gates_are_accurate_from_tiny_to_infinite_sums(form):
    sizes = np.float32([0, *np.geomspace(1e-20, 80, 500), 200, 1e30, np.inf, np.nan])
    x = np.concatenate([sizes, -sizes])[None, :, None]
    zeros, real, shut = np.zeros_like(x), np.ones(x.shape[:2], bool), np.full_like(x, -np.inf)

    def cell(write, keep, new, before):
        given = np.concatenate([write, keep, new, zeros], -1)
        weights = np.zeros((1, 4), "f4"), np.zeros(4, "f4")
        with using(form):
            return recurrence.recur(*weights, given, real, [zeros[0], before[0]], False)[1][1]

    wide = np.float64(x[0])
    np.testing.assert_allclose(cell(-shut, shut, x, zeros), np.tanh(wide), 1e-6)
    sigmoid = 1 / (1 + np.exp(-wide.clip(-700)))
    np.testing.assert_allclose(cell(shut, x, zeros, zeros + 1), sigmoid, 1e-6, 1e-38)


@pytest.mark.parametrize("form", KERNELS)
def test_the_largest_float_under_a_mask_reaches_no_gradient(form):
    q, mask = normal(1, 8, 1, 16), (np.arange(8) < 6)[None, None, None]
    huge = np.where(mask.reshape(1, 8, 1, 1), q, np.finfo("f4").max)
    grad = jax.grad(lambda q, k, v: fnn.ops.attention(q, k, v, mask=mask).sum(), (0, 1, 2))
    with using(form):
        assert_close(grad(q, q, huge), grad(q, q, q))
