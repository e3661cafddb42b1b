import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn import nn
from tests.support import KEY, assert_close, normal

EVAL = fnn.Context(train=False)


@pytest.mark.parametrize("length", [1, 64, 65, 300])
def test_blocked_attention_matches_float64_with_masks_and_empty_rows(length):
    q, k, v = (normal(2, length, 2, 4, seed=i) for i in range(3))
    mask = normal(2, 1, 1, length) > 0
    visible = mask & np.tri(length, dtype=bool)
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q, np.float64(k)) / 2) * visible
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)

    def attend(q):
        y = fnn.ops.attention(q, k, v, mask=mask, causal=True)
        return y.sum(), y

    grad, y = jax.jit(jax.grad(attend, has_aux=True))(q)
    assert_close(y, np.einsum("bhqk,bkhd->bqhd", weights, v))
    assert np.isfinite(grad).all()


def test_dropout_acts_on_the_weights_and_keeps_their_mean():
    q, v = jnp.zeros((50, 100, 1, 100)), jnp.broadcast_to(jnp.eye(100)[:, None], (50, 100, 1, 100))
    weights = np.asarray(fnn.ops.attention(q, q, v, dropout=0.2, dropout_key=KEY))
    assert_close(np.unique(weights), np.array([0, 0.0125]))
    assert weights.mean() == pytest.approx(0.01, rel=0.01)


def test_rotary_positions_multiply_by_a_complex_phase():
    x, positions = normal(5, 2, 6), np.array([0, 1, 2, 30, 7])
    phase = np.exp(1j * positions[:, None, None] * 100.0 ** -(np.arange(3) / 3))
    turned = (x[..., :3] + 1j * x[..., 3:]) * phase
    assert_close(
        fnn.ops.rotary(x, positions, base=100), np.concatenate([turned.real, turned.imag], -1)
    )


def test_with_rotary_positions_only_distances_matter():
    layer, x = nn.MultiHeadAttention(8, 2, rotary_base=100), normal(2, 5, 8)
    params = layer.init(KEY)
    assert_close(layer.apply(params, x, positions=jnp.arange(5) + 9), layer.apply(params, x))
    assert (
        abs(layer.apply(params, x, positions=jnp.arange(5) * 2) - layer.apply(params, x)).max()
        > 0.01
    )


@pytest.mark.parametrize("kind", [nn.MultiHeadAttention, nn.TransformerBlock])
def test_decoding_in_pieces_equals_one_call_and_a_full_cache_is_never_silent(kind):
    layer, x = kind(8, 4, kv_heads=2, causal=True, rotary_base=100), normal(2, 6, 8)
    params, cache, pieces = layer.init(KEY), layer.init_cache(2, 6), []
    real = np.array([[1, 1, 1, 1, 1, 1], [1, 0, 1, 1, 1, 1]])

    def decode(x, cache):
        return fnn.call(kind.decode, layer, params, EVAL, x, cache, key_mask=real)[0]

    for piece in np.split(x, [3, 4, 5], 1):
        y, cache = jax.jit(decode)(piece, cache)
        pieces.append(y)
    assert_close(np.concatenate(pieces, 1), layer.apply(params, x, key_mask=real))
    assert np.isnan(jax.jit(decode)(x[:, :1], cache)[0]).all()
    with pytest.raises(ValueError, match="no room for position 6"):
        decode(x[:, :1], cache)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": np.ones((3, 3), bool)}, r"boolean mask of shape \(3, 2, 3, 3\)"),
        ({"mask": np.zeros((1, 1, 3, 3))}, "got float32"),
        ({"key_mask": np.ones((3, 4), bool)}, r"mask of shape \(3, 3\)"),
        ({"context": normal(3, 5, 8)}, "as many queries as keys"),
        ({"positions": np.arange(3)}, "without rotary_base"),
    ],
)
def test_an_ambiguous_call_raises(options, message):
    layer = nn.MultiHeadAttention(8, 2, causal=True)
    with pytest.raises(ValueError, match=message):
        layer.apply(layer.init(KEY), normal(3, 3, 8), **options)
