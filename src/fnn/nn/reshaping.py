"""Layers that rearrange their input."""

import math
from typing import TypeVar

import jax
from jax.typing import ArrayLike

from fnn.core.dtypes import to_array
from fnn.core.errors import ShapeError
from fnn.core.module import Module

T = TypeVar("T")


class Flatten(Module):
    """Merge every axis after the first. Images flatten in height, width, channel order.

    >>> fnn.nn.Flatten().apply({}, jnp.ones((8, 4, 4, 50))).shape
    (8, 800)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = to_array(x)
        if x.ndim < 2:
            raise ShapeError(f"expected an input of shape (batch, ...); got {x.shape}")
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))


class Identity(Module):
    """Returns its input: what to put in the place of a layer that you remove."""

    def __call__(self, x: T) -> T:
        return x
