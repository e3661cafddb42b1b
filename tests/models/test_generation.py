import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.models import GPT2, generate
from fnn.models.sampling import sampler
from tests.support import KEY, compilations, normal

MODEL, PROMPTS = GPT2(7, context=24, width=8, depth=1, heads=2), [[1, 2, 3, 4], [6], [5, 0]]


@pytest.fixture(scope="module")
def params():
    return jax.tree.map(lambda p: p * 30 if p.ndim > 1 else p, MODEL.init(KEY))


class Counter(fnn.Module):
    """Says the sum of all its tokens, modulo 10."""

    def __call__(self, tokens):
        return jax.nn.one_hot(tokens.cumsum(1) % 10, 10)

    def init_cache(self, batch, capacity):
        return jnp.zeros(batch, jnp.int32)

    def decode(self, tokens, cache):
        total = cache + tokens.sum(1)
        return jax.nn.one_hot(total % 10, 10), total


def test_any_padding_gives_what_each_prompt_gives_alone(params):
    forward, expected = jax.jit(MODEL.apply), []
    for prompt in PROMPTS:
        tokens = np.pad([prompt], [(0, 0), (0, 12 - len(prompt))])
        for i in range(len(prompt), len(prompt) + 8):
            tokens[0, i] = forward(params, tokens)[0, i - 1].argmax()
        expected.append(tokens[0, len(prompt) :][:8].tolist())
    padded = np.array([[1, 2, 3, 4], [6, -100, 99, 3], [3, 5, 3, 0]])
    mask = np.array([[1, 1, 1, 1], [1, 0, 0, 0], [0, 1, 0, 1]])
    assert generate(MODEL, params, PROMPTS, 8).tolist() == expected
    assert generate(MODEL, params, padded, 8, mask=mask).tolist() == expected
    assert (
        jax.jit(lambda x, m: generate(MODEL, params, x, 8, mask=m))(padded, mask).tolist()
        == expected
    )
    with compilations() as compiled:
        generate(MODEL, params, [[1] * 13, [2], [3] * 5], 11)
    assert compiled == []


def test_a_model_of_ones_own_stops_early_and_streams():
    streamed, job = [], (Counter(), {}, [[1], [3]], 7)
    tokens = generate(*job, stop=[4, 9], fill=-100, on_tokens=streamed.append)
    assert tokens.tolist() == [[1, 2, 4, *[-100] * 4], [3, 6, 2, 4, *[-100] * 3]]
    assert np.array_equal(np.transpose(streamed), tokens[:, :4])
    assert generate(*job, stop=4).tolist() == [[1, 2, *[4] * 5], [3, 6, 2, *[4] * 4]]
    with pytest.raises(fnn.ArgumentError, match="takes no mask"):
        generate(Counter(), {}, PROMPTS, 2)


@pytest.mark.parametrize("share", [0.0, 0.3, 0.8, 1.0])
def test_top_p_draws_from_the_fewest_tokens_that_hold_it(share):
    logits = normal(9)
    chances = np.exp(np.float64(logits) / 2) / np.exp(np.float64(logits) / 2).sum()
    above = np.array([chances[chances > chance].sum() for chance in chances])
    expected = chances * ((above < share) | (above == 0))
    choose = jax.jit(lambda how: how.choose(jnp.tile(logits, (20_000, 1)), None, 0))
    shares = np.bincount(choose(sampler(KEY, 2.0, None, share, None)), minlength=9) / 20_000
    assert shares == pytest.approx(expected / expected.sum(), abs=0.015)
    assert np.array_equal(shares > 0, expected > 0)


def test_attention_gives_its_weights_and_takes_a_bias_and_a_cached_context():
    layer = fnn.nn.MultiHeadAttention(4, 2, kv_heads=1, scale=0.3, bias=False)
    params, x, context = layer.init(KEY), normal(2, 3, 4), normal(2, 5, 4, seed=1)
    options = {"bias": normal(1, 2, 3, 5), "key_mask": np.arange(5) < np.c_[[5, 2]]}
    w = {name: np.float64(params[name]["weight"]) for name in params}
    scores = np.einsum("nqhd,nkd->nhqk", (x @ w["query"]).reshape(2, 3, 2, 2), context @ w["key"])
    weights = np.exp(0.3 * scores + options["bias"]) * options["key_mask"][:, None, None]
    weights /= weights.sum(-1, keepdims=True)
    y = np.einsum("nhqk,nkd->nqhd", weights, context @ w["value"]).reshape(2, 3, 4) @ w["out"]

    def both(layer):
        hidden = jnp.where(options["key_mask"][..., None], context, jnp.nan)
        cached = layer.cache_context(hidden, key_mask=options["key_mask"])
        return layer.attention_weights(x, hidden, **options), layer(x, cached, **options)

    got = jax.jit(lambda: fnn.call(both, layer, params, fnn.Context(train=False))[0])()
    np.testing.assert_allclose(got[0], weights, atol=1e-6)
    np.testing.assert_allclose(got[1], y, atol=1e-5)


def test_top_p_takes_only_as_many_ties_as_it_needs():
    tokens = sampler(KEY, None, None, 0.25, None).choose(jnp.zeros((500, 10)), None, 0)
    assert len(np.unique(tokens)) == 3
