"""The forms that an operation can take, and ways to run a function in each."""

import contextlib
import os

import jax
import pytest

import fnn
from fnn.ops import modes, native

KERNELS = native.instruction_sets() if native.choice().name else []
FORMS = ["plain", "xla", *KERNELS]
EACH_FORM = pytest.mark.parametrize("form", FORMS)
EACH_KERNEL = pytest.mark.parametrize("form", KERNELS)
ON_CPU = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about the CPU's forms")
WITH_KERNELS = pytest.mark.skipif(
    not KERNELS or jax.default_backend() != "cpu", reason="the kernels are not in use"
)


def draws(count):
    """Seeds for a property test. `make sanitize` asks for several times as many."""
    return pytest.mark.parametrize("seed", range(count * int(os.environ.get("FNN_REPEATS", "1"))))


@contextlib.contextmanager
def using(form):
    if form == "plain":
        with fnn.ops.plain():
            yield
        return
    if form != "xla":
        native.register(form)
    with modes._kernels("" if form == "xla" else form):
        yield


def with_gradients(fn, inputs, dy):
    @jax.jit
    def run(inputs, dy):
        y, back = jax.vjp(fn, *inputs)
        return y, *back(dy)

    return run(inputs, dy)


def kernels_in(fn, *inputs, **options):
    """How many calls of a kernel the lowered function has."""
    return jax.jit(fn, **options).lower(*inputs).as_text().count("custom_call @fnn_")
