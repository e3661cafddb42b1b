"""A user's own `jnp` code in ONNX Runtime, beside JAX."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnn
from fnn import nn
from tests.export.runtime import Saved, assert_same
from tests.support import KEY, normal

W, TABLE = normal(4, 4) / 2, normal(9, 4)


def ints(x, dtype=jnp.int32):
    return (x * 100).astype(jnp.int32).astype(dtype)


def window(x, op, start, **options):
    return lax.reduce_window(x, start, op, (1, 3, 2), (1, 2, 1), "VALID", **options)


def convolved(x, **options):
    options = {"window_strides": (1,), "padding": [(2, 1)]} | options
    groups = options.get("feature_group_count", 1)
    layout = "NWC", "OIW", "CNW"
    return lax.conv_general_dilated(
        x, normal(6, 4 // groups, 2), dimension_numbers=layout, **options
    )


def counted_up(x):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.sin(c[1]) + x), (0, x))[1]


def scanned(x, reverse=False):
    def step(h, x):
        return (h := jnp.tanh(h @ W + x)), h * x.shape[0]

    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1), reverse=reverse)[1].swapaxes(
        0, 1
    )


# Smooth functions that keep the shape (batch, time, 4), and so can follow each other.
SMOOTH = {
    "activations": lambda x: jax.nn.softplus(x) + jax.nn.gelu(x) * jax.nn.hard_swish(x),
    "more activations": lambda x: jax.nn.elu(x) - jax.nn.log_sigmoid(x) + jax.nn.gelu(x, False),
    "trigonometry": lambda x: jnp.sin(x) * jnp.cos(x) + jnp.arctan(x) + jnp.arcsinh(x),
    "powers": lambda x: (
        (1 + x**2) ** -1.5 + jnp.exp2(-abs(x)) + (1 + abs(x)) ** -3 + jnp.log2(1 + x**4)
    ),
    "clip": lambda x: x.clip(-0.5, 1) + jnp.maximum(x, x[..., ::-1]),
    "softmax": lambda x: jax.nn.softmax(x, 1) + jax.nn.logsumexp(x, (1, 2), keepdims=True),
    "moments": lambda x: (
        (x - x.mean(1, keepdims=True)) / jnp.sqrt(x.var((1, 2))[:, None, None] + 1)
    ),
    "extremes": lambda x: x - x.max(1, keepdims=True) + x.min(-1)[..., None],
    "across the batch": lambda x: x - x.mean(0) / 2,
    "product": lambda x: x @ W.T,
    "einsum": lambda x: jnp.einsum("btc,bsc,bsd->btd", x, jnp.tanh(x), x) / x.shape[1] / 4,
    "heads": lambda x: x.reshape(x.shape[0], -1, 2, 2).swapaxes(2, 3).reshape(x.shape),
    "scrambled": lambda x: x.swapaxes(1, 2).reshape(x.shape),
    "rows": lambda x: (x.reshape(-1, 4) @ W).reshape(x.shape),
    "split": lambda x: jnp.concatenate(jnp.split(x, [1, 3], -1)[::-1], -1),
    "stack": lambda x: jnp.stack([x[..., 0], x[..., 3], x.sum(-1), jnp.ones(x.shape[:2])], -1),
    "ends": lambda x: x + x[:, :1] - x[:, -1][:, None],
    "shift": lambda x: jnp.pad(x, [(0, 0), (2, 0), (0, 0)], constant_values=0.5)[:, :-2],
    "roll": lambda x: jnp.roll(x, 1, 1) + jnp.roll(x, -1, 2) * jnp.flip(x, 1),
    "tile": lambda x: jnp.tile(x, (1, 1, 2))[..., 1:5] + jnp.repeat(x, 2, 2)[..., 2:6],
    "running": lambda x: jnp.cumsum(x, 1) / 4 + lax.cummax(x, 1, reverse=True),
    "sort": lambda x: jnp.sort(x, 1) + lax.top_k(x, 2)[0][..., 1:],
    "positions": lambda x: x + jnp.sin(jnp.arange(x.shape[1])[:, None] * jnp.arange(4.0)),
    "triangle": lambda x: jnp.tril(jnp.ones((x.shape[1],) * 2)) @ x / x.shape[1],
    "lookup": lambda x: x[..., jnp.array([3, 0, 0, -2])],
    "update": lambda x: x.at[:, 0].set(1.0).at[..., jnp.array([1, 1])].add(x[..., :2]),
    "scan": scanned,
    "while": counted_up,
    "gradient": lambda x: jax.grad(lambda x: jnp.tanh(x @ W).sum())(x),
    "vmap": jax.vmap(lambda row: jax.checkpoint(jnp.tanh)(row) - row[0]),
}
OTHERS = {
    "rounding": lambda x: [
        f(jnp.round(x * 4) / 2) for f in (jnp.round, lax.round, jnp.floor, jnp.ceil, jnp.sign)
    ],
    "remainders": lambda x: (x % 0.7, ints(x) % -7, ints(x) // 7, lax.rem(ints(x), 5)),
    "by zero": lambda x: (lax.div(ints(x), ints(x) % 2), lax.rem(ints(x), ints(x) % 2)),
    "small integers": lambda x: [ints(x, t) * ints(x, t) - 9 for t in ("i1", "u1", "i2", "u4")],
    "bits": lambda x: (
        ints(x) << 3,
        ints(x) >> 2,
        ints(x, "u1") >> 1,
        ~ints(x) ^ 5,
        ints(x) ** (ints(x) & 3),
    ),
    "saturation": lambda x: [
        (x * 1e3).astype("u1"),
        (x * 1e10).astype("i4"),
        jnp.log(x).astype("i2"),
    ],
    "booleans": lambda x: (
        jnp.where(x > 1, x < 2, x < -1),
        (x > 0).any(1),
        (x > -2).all((1, 2)),
        (x > 0) + (x > 1),
        (x > 0).sum(1),
        (x > 0).argmax(-1),
    ),
    "special": lambda x: (
        jnp.arctan2(x, x[..., ::-1]),
        jnp.cbrt(x),
        jnp.sinh(x),
        jnp.arccos(x),
        jax.scipy.special.erf(x),
    ),
    "near zero": lambda x: (
        jnp.log1p(x * 1e-7),
        jnp.expm1(x * 1e-7),
        jnp.log1p(x),
        jnp.expm1(x * 9),
    ),
    "tails": lambda x: (jnp.log(lax.erfc(abs(x) * 2)), jax.scipy.stats.norm.logcdf(x * 5)),
    "not finite": lambda x: (
        jnp.nan_to_num(jnp.log(x)),
        jnp.isinf(1 / jnp.floor(x)),
        jnp.nanmean(jnp.log(x), 1),
    ),
    "NaN wins": lambda x: [
        f(jnp.log(x + 1), 1) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.argsort)
    ],
    "NaN in a window": lambda x: fnn.ops.max_pool(jnp.log(x + 1.5), 2, padding=1),
    "a window of minus infinity": lambda x: fnn.ops.max_pool(jnp.log(jax.nn.relu(x)), 2),
    "NaN in a segment": lambda x: jax.ops.segment_max(
        jnp.log(x[0, :, 0] + 1), ints(x[0, :, 1]) % 2, 2
    ),
    "none at all": lambda x: (
        (x[..., :0] > 0).any(-1),
        (x[..., :0] > 0).all(-1),
        x[..., :0].sum(-1),
    ),
    "ties": lambda x: (
        jnp.argsort(jnp.round(x), 1),
        jnp.argsort(ints(x) % 3, descending=True),
        jnp.lexsort([ints(x) % 2, ints(x) % 3]),
    ),
    "products": lambda x: (
        x.prod(-1),
        jnp.cumprod(x, 2),
        lax.cumlogsumexp(x, 1),
        jnp.cumsum(x > 0, 1),
    ),
    "search": lambda x: (
        jnp.digitize(x, jnp.array([-1, 0, 2.0])),
        jnp.interp(x, jnp.arange(3.0), W[0, :3]),
        jnp.median(x, -1),
    ),
    "one hot": lambda x: jax.nn.one_hot(x.argmax(-1), 4, axis=1),
    "out of range": lambda x: [
        jnp.take(TABLE, ints(x) // 10, 0, mode=m) for m in ("fill", "clip", "wrap")
    ],
    "along": lambda x: jnp.take_along_axis(x, ints(x) % 3 - 1, 1),
    "pairs": lambda x: (
        x[jnp.arange(x.shape[0]), x[..., 0].argmax(1)],
        jnp.asarray(TABLE)[ints(x) % 9, ints(x) % 4],
    ),
    "windows": lambda x: jax.vmap(lambda i: lax.dynamic_slice(TABLE, (i, 1), (3, 2)))(
        ints(x[:, 0, 0]) // 20
    ),
    "dynamic": lambda x: lax.dynamic_update_slice_in_dim(
        x, lax.dynamic_slice_in_dim(x, ints(x).max() % 5, 2, 2), 1, 2
    ),
    "segments": lambda x: [
        f(x.reshape(-1, 4), ints(x[..., 0]).ravel() % 7 - 1, 5)
        for f in (jax.ops.segment_sum, jax.ops.segment_max, jax.ops.segment_prod)
    ],
    "strides": lambda x: (
        x[:, ::2],
        x[:, 1:],
        x[:, ::-2, 1::2],
        x[..., :0],
        jnp.diff(x, axis=2),
        x.T,
        jnp.diagonal(x[:, 0, :, None] * W, 0, 1, 2),
    ),
    "gaps": lambda x: lax.pad(x, x[0, 0, 0], [(0, 0, 0), (1, 2, 1), (-5, 3, 2)]),
    "outer": lambda x: (
        x[..., None] * x[:, :1, None],
        jnp.einsum("btc,bte->ceb", x, x),
        x @ W[0],
        ints(x) @ ints(W),
        jnp.vdot(x, x),
    ),
    "broadcasts": lambda x: (
        jnp.broadcast_to(x[:, :1], x.shape).sum(1),
        jnp.ones_like(x).reshape(x.shape[0], -1),
        jnp.zeros(3),
        x.shape[1],
    ),
    "convolutions": lambda x: [
        convolved(x, window_strides=(2,), rhs_dilation=(2,)),
        convolved(x, padding=[(-1, 3)]),
        convolved(x, lhs_dilation=(2,), feature_group_count=2),
        convolved(x, lhs_dilation=(3,), window_strides=(2,)),
    ],
    "pools": lambda x: [
        window(jnp.pad(x, [(0, 0), (2, 1), (0, 0)]) - 1, *pair)
        for pair in [(lax.add, 0.0), (lax.max, -np.inf), (lax.min, np.inf)]
    ],
    "pools of integers": lambda x: fnn.ops.max_pool(ints(x), 2, padding=1),
    "branches": lambda x: [
        lax.switch(ints(x[0, 0, 0]) % 3, [jnp.sin, jnp.zeros_like, lambda x: x], x),
        lax.cond(x.sum() > 0, scanned, counted_up, x),
        lax.platform_dependent(x, cpu=jnp.sin, default=jnp.sin),
    ],
    "backwards": lambda x: (
        scanned(x, reverse=True),
        lax.map(jnp.sin, x),
        lax.fori_loop(0, 3, lambda i, x: x * i + 1, x),
    ),
    "constants": lambda x: x @ jnp.linalg.inv(W) + jax.random.normal(jax.random.key(1), (4,)),
    "through a layer": lambda x: jax.grad(
        lambda x: nn.LayerNorm(4, affine=False)._normalize(x)[..., 0].sum()
    )(x),
}
LAYERS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.Conv1d(4, 4, 3, padding="SAME"),
    lambda: nn.Conv1d(4, 4, 2, padding=[(2, 0)], dilation=2, groups=4),
    lambda: nn.Sequential(
        nn.ConvTranspose1d(4, 6, 4, stride=2, padding=1), nn.Conv1d(6, 4, 2, stride=2)
    ),
    lambda: nn.Sequential(nn.Upsample(2, method="linear"), nn.AvgPool1d(2)),
    lambda: nn.MaxPool1d(3, stride=1, padding=1),
    lambda: nn.BatchNorm(4),
    lambda: nn.LayerNorm(4, eps=0.1),
    lambda: nn.RMSNorm(4, eps=0.1),
    lambda: nn.GroupNorm(2, 4, eps=0.1),
    lambda: nn.PReLU(4),
    lambda: nn.Sequential(nn.GELU(), nn.Softmax()),
    lambda: nn.TransformerBlock(4, 2, causal=True, eps=0.1),
    lambda: nn.Sequential(nn.GRU(4, 2, bidirectional=True), lambda pair: pair[0]),
    lambda: nn.Repeat(nn.Sequential(nn.Conv1d(4, 4, 1), nn.Tanh()), 2),
]


def compare(model, folder, free):
    params = model.init(KEY)
    buffers = jax.tree.map(lambda x: x + abs(normal(*x.shape)), model.init_buffers())
    options = {"buffers": buffers, "free_axes": {1: "time"} if free else {0: None}}
    saved = Saved(fnn.export.onnx(model, params, normal(3, 5, 4), **options), folder)
    for shape in [(1, 8, 4), (7, 3, 4)] if free else [(3, 5, 4)]:
        x = normal(*shape, seed=1)
        assert_same(saved(x), jax.jit(fnn.predict, static_argnums=0)(model, params, buffers, x))


@pytest.mark.parametrize("name", [*SMOOTH, *OTHERS])
@pytest.mark.parametrize(
    "free",
    [pytest.param(True, marks=pytest.mark.thorough), pytest.param(False, marks=pytest.mark.slow)],
)
def test_a_function_gives_what_it_gives_in_jax(name, free, tmp_path):
    compare(nn.Sequential((SMOOTH | OTHERS)[name]), tmp_path, free)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(int(os.environ.get("FNN_DRAWS", 8))))
def test_a_random_composition_gives_what_it_gives_in_jax(seed, tmp_path):
    """A layer leaves its axes in an order of its own, which the next function must cope with."""
    rng, parts = np.random.default_rng(seed), []
    for _ in range(3):
        parts += [LAYERS[rng.integers(len(LAYERS))](), SMOOTH[rng.choice([*SMOOTH])]]
    compare(nn.Sequential(*parts), tmp_path, free=seed % 3 > 0)
