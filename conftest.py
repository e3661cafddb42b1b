"""Names that the doctests and the docs' code blocks use without importing them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn


@pytest.fixture(autouse=True)
def _doctest_names(request):
    if isinstance(request.node, pytest.DoctestItem):
        names = request.getfixturevalue("doctest_namespace")
        names.update(fnn=fnn, jax=jax, jnp=jnp, np=np, optax=optax)
        names["folder"] = request.getfixturevalue("tmp_path")
