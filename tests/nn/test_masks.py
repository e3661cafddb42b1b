"""What a mask hides, beyond the padding that the contract covers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn import nn
from tests.support import KEY, Custom, assert_close, normal, training


def by_rows(q, k, v, visible):
    """Attention in float64, which never touches a key that a query may not see."""
    y = np.zeros(q.shape)
    for b, i, h in np.ndindex(q.shape[:-1]):
        seen, shared = visible[b, h, i], h * k.shape[2] // q.shape[2]
        if seen.any():
            weights = np.exp(np.float64(k[b, seen, shared]) @ q[b, i, h] / q.shape[-1] ** 0.5)
            y[b, i, h] = weights @ v[b, seen, shared] / weights.sum()
    return y


@pytest.mark.parametrize("seed", range(12))
def test_a_nan_reaches_exactly_the_queries_that_see_it(seed):
    rng, causal = np.random.default_rng(seed), seed % 2 == 1
    q, k, v = (normal(2, 6, heads, 3, seed=i) for i, heads in enumerate([4, 2, 2]))
    for array in q, k, v:
        array[tuple(rng.integers(array.shape))] = np.nan
    mask = None if seed == 1 else rng.random([rng.choice([1, n]) for n in (2, 4, 6, 6)]) < 0.7
    visible = np.broadcast_to(True if mask is None else mask, (2, 4, 6, 6))
    want = by_rows(q, k, v, np.tril(visible) if causal else visible)
    sound = np.isfinite(want).all(-1, keepdims=True)

    def attend(*operands):
        y = fnn.ops.attention(*operands, mask=mask, causal=causal)
        return jnp.where(sound, y, 0).sum(), y

    grads, got = jax.jit(jax.grad(attend, (0, 1, 2), has_aux=True))(q, k, v)
    assert np.array_equal(np.isfinite(got).all(-1, keepdims=True), sound)
    assert_close(np.where(sound, got, 0), np.where(sound, want, 0))
    assert all(np.isfinite(grad).all() for grad in grads)


def test_padding_in_a_context_and_in_a_cache_reaches_no_gradient():
    layer, block = nn.MultiHeadAttention(4, 2), nn.TransformerBlock(4, 2, causal=True)
    real, x = np.array([[False, True, True]]), normal(1, 3, 4)

    def crossing(params, context):
        return layer.apply(params, x, context, key_mask=real).sum()

    def decoding(params, x):
        def run(bound):
            return bound.decode(x, block.init_cache(1, 3), key_mask=real)[0][:, 1:].sum()

        return fnn.call(run, block, params, fnn.Context(train=False))[0]

    for loss, params in (crossing, layer.init(KEY)), (decoding, block.init(KEY)):
        both = jax.jit(jax.value_and_grad(loss))
        assert_close(both(params, np.where(real[..., None], x, np.nan)), both(params, x))


def test_a_real_query_that_nothing_attends_to_keeps_its_nan():
    block, x = nn.TransformerBlock(4, 2), normal(1, 3, 4)
    x[0, 2, 0] = np.nan
    y = block.apply(block.init(KEY), x, mask=np.tri(3, k=-1, dtype=bool)[None, None])
    assert np.isnan(y).any(-1).tolist() == [[False, False, True]]


@pytest.mark.parametrize("name", ["mask", "key_mask"])
def test_an_additive_mask_is_never_read_as_a_boolean_one(name):
    layer, x = nn.TransformerBlock(4, 2), normal(1, 3, 4)
    additive = np.array([0, 0, -10000]).reshape((1, 1, 1, 3) if name == "mask" else (1, 3))

    def apply(mask):
        return layer.apply(layer.init(KEY), x, **{name: mask})

    for mask in additive, np.float32(additive):
        with pytest.raises(ValueError, match="pass mask == 0"):
            apply(mask)
    assert np.isnan(jax.jit(apply)(additive)).all()
    with pytest.warns(UserWarning, match="hides everything"):
        apply(0 * additive)
    assert_close(jax.jit(apply)(np.int32(additive == 0) * 2), apply(additive == 0))


def test_steps_beyond_every_length_leave_a_cells_buffers():
    def forward(self, x, state):
        return (self.norm(x),) * 2

    layer = fnn.replace(nn.GRU(2, 2), "forward", Custom(forward, norm=nn.BatchNorm(2)))
    params, x = layer.init(KEY), normal(4, 9, 2) + 2
    padded = layer.run(params, training(layer), x, lengths=np.full(4, 3))[1]
    assert_close(padded.buffers, layer.run(params, training(layer), x[:, :3])[1].buffers)


def test_a_large_float16_value_that_is_no_key_keeps_its_own_output():
    block, x = nn.TransformerBlock(8, 2), normal(1, 4, 8)
    x[0, 3, 0], params, mask = 5000, block.init(KEY), np.arange(4)[None, None, None] < 3
    half = fnn.with_precision(block, compute="float16")
    assert_close(half.apply(params, x, mask=mask), block.apply(params, x, mask=mask), 0.01)
