"""Random changes to images, as layers, so that they run inside the compiled step."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.arguments import check_int
from fnn.core.dtypes import to_array
from fnn.core.effects import is_training, next_key
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module


class RandomCrop(Module):
    """Pads images, `(batch, height, width, channels)`, with zeros, and cuts `size` out of each.

    In training each image gets a place of its own, and in evaluation the centre is taken.

    >>> fnn.nn.RandomCrop(24, padding=2).apply({}, jnp.ones((8, 28, 28, 1))).shape
    (8, 24, 24, 1)
    """

    def __init__(self, size: int | tuple[int, int], *, padding: int = 0) -> None:
        sizes = size if isinstance(size, tuple | list) else (size, size)
        if len(sizes) != 2:
            raise ArgumentError(f"size must be one number, or (height, width); got {size!r}")
        self.size = tuple(check_int("size", side) for side in sizes)
        self.padding = check_int("padding", padding, 0)

    def __call__(self, images: ArrayLike) -> jax.Array:
        edge = (self.padding, self.padding)
        x = jnp.pad(_images(images), [(0, 0), edge, edge, (0, 0)])
        (height, width), channels = self.size, x.shape[3]
        down, across = x.shape[1] - height, x.shape[2] - width
        if min(down, across) < 0:
            raise ShapeError(f"expected at least {self.size} pixels, with padding; got {x.shape}")
        if not is_training(self):
            return x[:, down // 2 :, across // 2 :][:, :height, :width]
        places = jnp.array([down + 1, across + 1], jnp.int32)
        corners = jax.random.randint(next_key(self), (x.shape[0], 2), 0, places, jnp.int32)

        def cut(image: jax.Array, corner: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice(image, [*corner, jnp.int32(0)], (height, width, channels))

        return jax.vmap(cut)(x, corners)


class RandomFlip(Module):
    """In training, mirrors each image, `(batch, height, width, channels)`, with probability 1/2.

    Left and right trade places, or top and bottom if `vertical`.

    >>> ctx = fnn.Context(train=True, key=jax.random.key(0))
    >>> y, ctx = fnn.nn.RandomFlip().run({}, ctx, jnp.ones((8, 28, 28, 1)))
    """

    def __init__(self, *, vertical: bool = False) -> None:
        self.vertical = vertical

    def __call__(self, images: ArrayLike) -> jax.Array:
        x = _images(images)
        if not is_training(self):
            return x
        flip = jax.random.bernoulli(next_key(self), jnp.float32(0.5), (x.shape[0], 1, 1, 1))
        return jnp.where(flip, jnp.flip(x, 1 if self.vertical else 2), x)


def _images(images: ArrayLike) -> jax.Array:
    if (x := to_array(images)).ndim != 4:
        raise ShapeError(
            f"expected images of shape (batch, height, width, channels); got {x.shape}"
        )
    return x
