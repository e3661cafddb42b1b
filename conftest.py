"""Set-up for the tests and the doctests."""

import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn

# The tests spend their time compiling, and LLVM's optimizer is half of that. XLA's own passes still
# run, and the examples, docs and commands that the tests start as processes get the defaults.
_FLAGS = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
with mock.patch.dict(os.environ, XLA_FLAGS=_FLAGS.strip()):
    jax.jit(abs)(0)


@pytest.fixture(autouse=True)
def _doctest_names(request):
    if isinstance(request.node, pytest.DoctestItem):
        names = request.getfixturevalue("doctest_namespace")
        names.update(fnn=fnn, jax=jax, jnp=jnp, np=np, optax=optax)
        names["folder"] = request.getfixturevalue("tmp_path")
