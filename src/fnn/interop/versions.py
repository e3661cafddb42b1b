"""Importing NNX, which relies on parts of JAX that change between releases."""

import importlib
import importlib.metadata
from typing import Any

import jax

from fnn.core.errors import MissingExtraError


def import_nnx() -> Any:
    try:
        return importlib.import_module("flax.nnx")
    except (ImportError, AttributeError) as error:
        raise MissingExtraError(
            f"the NNX of Flax {importlib.metadata.version('flax')} cannot be imported under JAX "
            f"{jax.__version__} ({error}). Flax 0.12.12 works with JAX 0.12.1, and Flax 0.12.8 "
            "with JAX 0.10.2. The Linen bridges do not need NNX."
        ) from error
