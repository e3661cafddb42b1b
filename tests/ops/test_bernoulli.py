import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnn.ops import native
from fnn.ops.bernoulli import bernoulli


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.parametrize(
    ("chance", "shape"), [(0.9, (2**18,)), (1 / 3, (7, 211, 181)), (1.0, (3, 2**17))]
)
def test_the_draws_are_those_of_jax(chance, shape, impl):
    def theirs(key):
        return jax.random.bernoulli(key, jnp.float32(chance), shape)

    keys = jax.random.split(jax.random.key(len(shape), impl=impl))
    ours = jax.jit(lambda key: bernoulli(key, chance, shape))
    assert np.array_equal(ours(keys[0]), theirs(keys[0]))
    assert np.array_equal(jax.vmap(ours)(keys), jax.vmap(theirs)(keys))
    expected = impl != "rbg" and native.choice().name and jax.default_backend() == "cpu"
    assert ('"bernoulli"' in ours.lower(keys[0]).as_text()) == bool(expected)
