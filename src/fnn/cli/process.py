"""What the commands set up for their process, and say about it."""

import contextlib
import os
import warnings

import jax

import fnn
from fnn.cli.schema import Train
from fnn.files import cache_folder
from fnn.ops import native
from fnn.ops.modes import is_tuned

_MAX_CACHE_BYTES = 2**28


def keep_compilations() -> None:
    """Use JAX's compilation cache, unless the user has set it up or the folder is read-only."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = cache_folder() / "compiled"
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def set_arithmetic(settings: Train) -> None:
    """Call it before anything uses JAX, since XLA reads its flags once. Of two, the last holds."""
    if settings.deterministic is not None:
        flag = f"--xla_gpu_deterministic_ops={str(settings.deterministic).lower()}"
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}".strip()
    if settings.tf32 is not None:
        jax.config.update("jax_default_matmul_precision", None if settings.tf32 else "highest")


def versions() -> str:
    kernels = native.choice()
    in_use = kernels.name or f"none, since {kernels.reason}"
    return f"fnn {fnn.__version__}, JAX {jax.__version__}, CPU kernels: {in_use}"


def warn_of_missing_kernels() -> None:
    if is_tuned() and not native.choice().name and native.VARIABLE not in os.environ:
        message = f"training is slower without the CPU kernels: {native.choice().reason}"
        warnings.warn(message, stacklevel=1)
