import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.interop import from_torch, to_torch
from fnn.models import GPT2, generate
from tests.support import KEY, assert_close, compilations

SIZES = {"context": 12, "width": 8, "depth": 2, "heads": 2}
MODEL, PROMPT = GPT2(7, **SIZES), np.array([[1, 2, 3], [6, 0, 0]])


@pytest.fixture(scope="module")
def params():
    return jax.tree.map(lambda p: p * 30 if p.ndim > 1 else p, MODEL.init(KEY))


@pytest.mark.parametrize(
    "model",
    [MODEL, GPT2(7, repeat=True, **SIZES), fnn.replace(MODEL, "blocks/*", fnn.nn.Remat)],
    ids=["list", "repeat", "remat"],
)
def test_cached_generation_equals_recomputing_everything(model, params):
    tokens, forward = np.pad(PROMPT, [(0, 0), (0, 9)]), jax.jit(MODEL.apply)
    for i in range(3, 12):
        tokens[:, i] = forward(params, tokens)[:, i - 1].argmax(-1)
    converted, _ = from_torch(model, to_torch(MODEL, params))
    assert_close(jax.jit(model.apply)(converted, tokens), forward(params, tokens))
    assert np.array_equal(generate(model, converted, PROMPT, 9), tokens[:, 3:])


@pytest.mark.thorough
def test_sampling_follows_the_tempered_top_k_distribution_and_compiles_once(params):
    prompts = np.repeat(PROMPT[:1], 20_000, 0)
    logits = np.float64(MODEL.apply(params, PROMPT[:1])[0, -1])
    expected = np.exp(logits / 4) * (logits >= np.sort(logits)[-3])
    generate(MODEL, params, prompts, 1, key=KEY, top_k=3)
    with compilations() as compiled:
        tokens = generate(MODEL, params, prompts, 1, key=KEY, temperature=4.0, top_k=3)
    assert compiled == []
    shares = np.bincount(np.ravel(tokens), minlength=7) / 20_000
    assert shares == pytest.approx(expected / expected.sum(), abs=0.015)
    assert np.count_nonzero(shares) == 3


def test_generation_under_a_precision_policy_and_with_nan_weights(params):
    mixed = fnn.with_precision(MODEL, compute=jnp.bfloat16)
    assert np.array_equal(generate(mixed, params, PROMPT, 2), generate(MODEL, params, PROMPT, 2))
    assert (generate(MODEL, jax.tree.map(lambda p: p * np.nan, params), PROMPT, 2) == -1).all()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((PROMPT, 11), {}, "context of 12"),
        ((PROMPT[0], 1), {}, r"\(batch, length\)"),
        ((PROMPT + 1, 1), {}, "token id 7"),
        ((PROMPT, 1), {"top_k": 2}, "needs a key"),
    ],
)
def test_mistakes_raise(arguments, options, message, params):
    with pytest.raises(ValueError, match=message):
        generate(MODEL, params, *arguments, **options)


def test_more_real_tokens_than_the_context_are_named_as_such(params):
    with pytest.raises(fnn.ArgumentError, match="more real tokens than the context of 12"):
        MODEL.apply(params, np.ones((1, 13), int), mask=np.ones((1, 13), bool))
