"""Prompts of any lengths as one array, of one of a few sizes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.dtypes import check_integers, namespace
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.paths import describe

_SMALLEST = 16


def bucket(length: int) -> int:
    """The next of 16, 32, 48, 64, 96, 128, 192 and so on."""
    unit = max(_SMALLEST, 1 << max((length - 1).bit_length() - 2, 0))
    return -(-length // unit) * unit


def read(prompt: Any, mask: Any, vocabulary: int | None) -> tuple[Any, Any]:
    """Tokens and mask, with all padding on the left. They stay on the host unless traced."""
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((prompt, mask)))
    xp: Any = jnp if traced else np
    listed = isinstance(prompt, list | tuple) and all(np.ndim(row) == 1 for row in prompt)
    if listed and len(lengths := {len(row) for row in prompt}) > 1:
        if mask is not None:
            raise ArgumentError("prompts of unequal length make their own mask; leave it out")
        mask = np.array([np.arange(max(lengths))[::-1] < len(row) for row in prompt])
        prompt = [[0] * (max(lengths) - len(row)) + [*row] for row in prompt]
    tokens = xp.asarray(prompt)
    if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
        raise ShapeError(
            "expected a prompt of token ids, (batch, length), or a list of them; "
            f"got {describe(tokens)}"
        )
    mask = xp.ones(tokens.shape, bool) if mask is None else xp.asarray(mask)
    if mask.shape != tokens.shape or mask.dtype.kind not in "biu":
        raise ShapeError(f"expected a boolean mask of shape {tokens.shape}; got {describe(mask)}")
    tokens = xp.where(mask != 0, tokens, 0)
    if not traced:
        _check(check_integers("the prompt", tokens), mask, vocabulary)
    mask = mask != 0
    order = mask.argsort(1, stable=True)
    return xp.take_along_axis(tokens.astype("i4"), order, 1), xp.take_along_axis(mask, order, 1)


def resized(array: Any, length: int) -> Any:
    """With more padding on the left, or less."""
    extra = max(length - array.shape[1], 0)
    return namespace(array).pad(array, [(0, 0), (extra, 0)])[:, -length:]


def _check(tokens: Any, mask: Any, vocabulary: int | None) -> None:
    if (mask < 0).any() or not mask.any(1).all():
        raise ArgumentError("each prompt needs a real token, where the mask is True or 1")
    if vocabulary and (wrong := tokens[(tokens < 0) | (tokens >= vocabulary)]).size:
        raise ArgumentError(f"token id {wrong[0]} is outside the range 0 to {vocabulary - 1}")
