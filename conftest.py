"""Set-up for the tests and the doctests."""

import atexit
import ctypes
import os
import shutil
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn.ops import native

if build := os.environ.get("FNN_TEST_KERNELS"):  # a sanitizer's, which has one instruction set
    native._open = lambda name: ctypes.CDLL(f"{build}/lib{name}.so")
    native.instruction_sets = lambda: [os.environ[native.VARIABLE]]

# One compilation cache serves the workers and every process that a test starts.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="fnn-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

# Tests of bit-exact results need a GPU to sum in a fixed order, as `train.deterministic` has it.
os.environ["XLA_FLAGS"] = f"--xla_gpu_deterministic_ops=true {os.environ.get('XLA_FLAGS', '')}"
# The tests spend their time compiling, and LLVM's optimizer is half of that. XLA's own passes still
# run, and the examples, docs and commands that the tests start as processes get the defaults.
# XLA does not support that level on a GPU.
_IS_OPTIMIZED = os.environ.get("FNN_OPTIMIZE") or shutil.which("nvidia-smi")
_LEVEL = "" if _IS_OPTIMIZED else "--xla_backend_optimization_level=0"
_FLAGS = f"{_LEVEL} {os.environ['XLA_FLAGS']}"
jax.config.update("jax_num_cpu_devices", 4)
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share one GPU
with mock.patch.dict(os.environ, XLA_FLAGS=_FLAGS.strip()):
    jax.jit(abs)(0)
# An accelerator multiplies float32 at less precision unless asked. The processes inherit this.
if jax.default_backend() != "cpu":
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    jax.config.update("jax_default_matmul_precision", "highest")


def pytest_terminal_summary(terminalreporter):
    if jax.default_backend() != "cpu":
        terminalreporter.write_line(
            "These tests ran with deterministic operations and full float32 products, which are "
            "not JAX's defaults on an accelerator."
        )


@pytest.fixture(autouse=True)
def _doctest_names(request):
    if isinstance(request.node, pytest.DoctestItem):
        names = request.getfixturevalue("doctest_namespace")
        names.update(fnn=fnn, jax=jax, jnp=jnp, np=np, optax=optax)
        names["folder"] = request.getfixturevalue("tmp_path")
