"""Padding with values from the array itself."""

from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp

from fnn.checks.arguments import check_choice
from fnn.core.dtypes import is_half, widened
from fnn.core.errors import ShapeError
from fnn.ops.windows import Pairs, is_free

Mode: TypeAlias = Literal["zeros", "reflect", "replicate", "circular"]

_IN_NUMPY = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def check_mode(name: str, mode: Mode) -> Mode:
    check_choice(name, mode, _IN_NUMPY)
    return mode


def pad(x: jax.Array, pairs: Pairs, mode: Mode) -> jax.Array:
    """`(..., *spatial, channels)`, with `(before, after)` cells added to each spatial axis."""
    for size, pair in zip(x.shape[-len(pairs) - 1 : -1], pairs, strict=True):
        most = jax.core.max_dim(*pair)
        needed = {"zeros": 0, "reflect": most + 1, "replicate": 1, "circular": most}[mode]
        if size < needed:
            raise ShapeError(
                f"{mode} padding of {most} expected at least {needed} cells; got {x.shape}"
            )
    widths = [*[(0, 0)] * (x.ndim - len(pairs) - 1), *pairs, (0, 0)]
    wide = widened(x) if is_half(x.dtype) else x  # in which the gradient is summed
    if mode == "zeros" or not is_free(*x.shape[-len(pairs) - 1 : -1]):
        return jnp.pad(wide, widths, _IN_NUMPY[mode]).astype(x.dtype)
    # jnp.pad asks how often it must repeat an axis, which a free size does not tell.
    for axis, (before, after) in enumerate(pairs, x.ndim - len(pairs) - 1):
        size = x.shape[axis]
        places = jnp.arange(before + size + after) - before
        reflected = size - 1 - abs(size - 1 - abs(places))
        places = {"reflect": reflected, "replicate": places, "circular": places % size}[mode]
        wide = wide.take(places, axis, mode="clip")
    return wide.astype(x.dtype)
