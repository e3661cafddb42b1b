"""Finding the compiled kernels, and calling them."""

import ctypes
import dataclasses
import functools
import importlib.resources
import os
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from fnn.core.errors import ArgumentError

VARIABLE = "FNN_KERNELS"
_NAMES = ("avx512", "avx2", "neon")
_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Choice:
    """The instruction set of the kernels in use, or None and the reason."""

    name: str | None
    reason: str = ""


def choice() -> Choice:
    with _lock:
        return _choose()


def instruction_sets() -> list[str]:
    """Those that were built and that this processor has, the best first."""
    processor = _open("processor")
    processor.fnn_instruction_sets.restype = ctypes.c_char_p
    return str(processor.fnn_instruction_sets().decode()).split()


@functools.cache
def register(name: str) -> None:
    # Before the backend exists, JAX would put off the registration, and a refusal would break it.
    jax.local_devices(backend="cpu")
    handler = jax.ffi.pycapsule(_open(name).fnn_kernel)
    jax.ffi.register_ffi_target(f"fnn_{name}", handler, platform="cpu")


def call(
    name: str,
    kernel: str,
    results: Sequence[Any],
    arguments: Sequence[jax.Array],
    settings: Sequence[int] = (0,),
    overwritten: dict[int, int] | None = None,
) -> list[jax.Array]:
    """Run a kernel of the library `name`. `kernels/handlers.cc` says what each one takes.

    `overwritten` maps arguments to the results that take their memory.
    """
    shapes = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    run = jax.ffi.ffi_call(f"fnn_{name}", shapes, input_output_aliases=overwritten)
    return list(run(*arguments, kernel=kernel, settings=np.array(settings, np.int64)))


@functools.cache
def _choose() -> Choice:
    wanted = os.environ.get(VARIABLE, "").strip().lower()
    if wanted in ("off", "0"):
        return Choice(None, f"{VARIABLE} is off")
    if wanted not in ("", "on", "1", *_NAMES):
        raise ArgumentError(f"{VARIABLE} must be on, off or one of {_NAMES}; got {wanted!r}")
    try:
        names = instruction_sets()
        if wanted in _NAMES and wanted not in names:
            raise ArgumentError(f"{VARIABLE} is {wanted}, and this processor has only {names}")
        if not names:
            return Choice(None, "they need a processor with AVX2")
        register(name := wanted if wanted in _NAMES else names[0])
    except FileNotFoundError:
        return Choice(None, "they were not built; install GCC or Clang, and then fnn again")
    except (OSError, RuntimeError) as error:
        return Choice(None, f"they do not load under JAX {jax.__version__} ({error})")
    return Choice(name)


@functools.cache
def _open(name: str) -> ctypes.CDLL:
    path = importlib.resources.files(__name__) / f"lib{name}.so"
    if not path.is_file():
        raise FileNotFoundError(path)
    return ctypes.CDLL(str(path))
