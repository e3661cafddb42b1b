"""Set-up for the tests and the doctests."""

import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn

# Tests of bit-exact results need a GPU to sum in a fixed order.
os.environ["XLA_FLAGS"] = f"--xla_gpu_deterministic_ops=true {os.environ.get('XLA_FLAGS', '')}"
# The tests spend their time compiling, and LLVM's optimizer is half of that. XLA's own passes still
# run, and the examples, docs and commands that the tests start as processes get the defaults.
_FLAGS = f"--xla_backend_optimization_level=0 {os.environ['XLA_FLAGS']}"
jax.config.update("jax_num_cpu_devices", 4)
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share one GPU
with mock.patch.dict(os.environ, XLA_FLAGS=_FLAGS.strip()):
    jax.jit(abs)(0)
# An accelerator multiplies float32 at less precision unless asked. The processes inherit this.
if jax.default_backend() != "cpu":
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True)
def _doctest_names(request):
    if isinstance(request.node, pytest.DoctestItem):
        names = request.getfixturevalue("doctest_namespace")
        names.update(fnn=fnn, jax=jax, jnp=jnp, np=np, optax=optax)
        names["folder"] = request.getfixturevalue("tmp_path")
