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
    """Merges every axis after the first into one.

    Images flatten in the order height, width, channels. In PyTorch the channels come first, so the
    weight of a `Linear` that follows must be reordered when it is brought from there.

    >>> fnn.nn.Flatten().apply({}, jnp.ones((8, 4, 4, 50))).shape
    (8, 800)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Flattens each example.

        Args:
            x: `(batch, ...)`, with at least two axes.

        Returns:
            `(batch, size)`, where `size` is the product of the sizes of the other axes.

        Raises:
            ShapeError: `x` has fewer than two axes.
        """
        x = to_array(x)
        if x.ndim < 2:
            raise ShapeError(f"expected an input of shape (batch, ...); got {x.shape}")
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))


class Identity(Module):
    """Returns its input unchanged. Put it in the place of a layer that you want to remove.

    >>> fnn.nn.Identity().apply({}, jnp.arange(3))
    Array([0, 1, 2], dtype=int32)
    """

    def __call__(self, x: T) -> T:
        """Passes its argument on.

        Args:
            x: Any value, which need not be an array.

        Returns:
            `x` itself.
        """
        return x
