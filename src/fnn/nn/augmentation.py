"""Random changes to images, as layers, so that they run inside the compiled step."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.arguments import check_int, check_real
from fnn.core.dtypes import floating, to_array, widened
from fnn.core.effects import is_training, next_key
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module
from fnn.ops.interpolation import crop_matrix
from fnn.ops.windows import numpy_for

_ATTEMPTS = 10  # at a box that fits, as in torchvision


class RandomCrop(Module):
    """Pads images, `(batch, height, width, channels)`, with zeros, and cuts `size` out of each.

    In training each image gets a place of its own, and in evaluation the centre is taken.

    >>> fnn.nn.RandomCrop(24, padding=2).apply({}, jnp.ones((8, 28, 28, 1))).shape
    (8, 24, 24, 1)
    """

    def __init__(self, size: int | tuple[int, int], *, padding: int = 0) -> None:
        self.size = _sides(size)
        self.padding = check_int("padding", padding, 0)

    def __call__(self, images: ArrayLike) -> jax.Array:
        edge = (self.padding, self.padding)
        x = jnp.pad(_images(images), [(0, 0), edge, edge, (0, 0)])
        (height, width), channels = self.size, x.shape[3]
        down, across = x.shape[1] - height, x.shape[2] - width
        if down < 0 or across < 0:
            raise ShapeError(f"expected at least {self.size} pixels, with padding; got {x.shape}")
        if not is_training(self):
            corner = 0, down // 2, across // 2, 0
            return jax.lax.dynamic_slice(x, corner, (x.shape[0], height, width, channels))
        places = jnp.array([down + 1, across + 1], jnp.int32)
        corners = jax.random.randint(next_key(self), (x.shape[0], 2), 0, places, jnp.int32)

        def cut(image: jax.Array, corner: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice(image, [*corner, jnp.int32(0)], (height, width, channels))

        return jax.vmap(cut)(x, corners)


class RandomResizedCrop(Module):
    """Cuts a random box out of each image, `(batch, height, width, channels)`, and resizes it.

    Boxes are drawn as in torchvision, and resized bilinearly with antialiasing, into floats. In
    evaluation, and if ten draws do not fit, the box is the largest central one within `ratio`.

    Args:
        size: That of the result: one integer, or `(height, width)`.
        scale: The least and the most of the image's area that a box has.
        ratio: The least and the most of a box's width over its height.

    >>> ctx = fnn.Context(train=True, key=jax.random.key(0))
    >>> fnn.nn.RandomResizedCrop(24).run({}, ctx, jnp.ones((8, 32, 48, 3)))[0].shape
    (8, 24, 24, 3)
    """

    def __init__(
        self,
        size: int | tuple[int, int],
        *,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
    ) -> None:
        self.size = _sides(size)
        self.scale, self.ratio = _bounds("scale", scale, 1), _bounds("ratio", ratio, math.inf)

    def __call__(self, images: ArrayLike) -> jax.Array:
        x = floating(_images(images))
        whole = jnp.array(x.shape[1:3], jnp.int32)
        sides = jnp.broadcast_to(self._central(*x.shape[1:3]), (x.shape[0], 2))
        corners = (whole - sides) // 2
        if is_training(self):
            found, drawn = self._draw(x.shape[0], whole)
            places = jax.random.randint(
                next_key(self), sides.shape, 0, whole - drawn + 1, jnp.int32
            )
            sides, corners = jnp.where(found, drawn, sides), jnp.where(found, places, corners)

        def cut(image: jax.Array, corner: jax.Array, side: jax.Array) -> jax.Array:
            corner, side = corner.astype(image.dtype), side.astype(image.dtype)
            rows, columns = map(crop_matrix, image.shape, corner, side, self.size)
            # In a product with a matrix, a NaN would reach every pixel.
            finite = jnp.isfinite(image)
            both = jnp.stack([jnp.where(finite, image, 0), ~finite])
            y, spoilt = jnp.einsum("ih,jw,nhwc->nijc", rows, columns, both, precision="highest")
            return jnp.where(spoilt > 0, jnp.nan, y)

        return jax.vmap(cut)(widened(x), corners, sides).astype(x.dtype)

    def _central(self, height: int, width: int) -> jax.Array:
        xp = numpy_for(height, width)
        whole = xp.array([height, width])
        most = xp.stack([whole[1] / self.ratio[0], whole[0] * self.ratio[1]]).round()
        return jnp.array(xp.minimum(whole, most), jnp.int32).clip(1)

    def _draw(self, count: int, whole: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each image, whether a box was found, and its height and width."""

        def uniform(low: float, high: float) -> jax.Array:
            return jax.random.uniform(next_key(self), (count, _ATTEMPTS), jnp.float32, low, high)

        area = whole.prod() * uniform(*self.scale)
        ratio = jnp.exp(uniform(*map(math.log, self.ratio)))
        sides = jnp.sqrt(jnp.stack([area / ratio, area * ratio], -1)).round().astype(jnp.int32)
        fits = ((sides > 0) & (sides <= whole)).all(-1, keepdims=True)
        return fits.any(1), jnp.take_along_axis(sides, fits.argmax(1, keepdims=True), 1)[:, 0]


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


def _sides(size: int | tuple[int, int]) -> tuple[int, ...]:
    sizes = size if isinstance(size, tuple | list) else (size, size)
    if len(sizes) != 2:
        raise ArgumentError(f"size must be one number, or (height, width); got {size!r}")
    return tuple(check_int("size", side) for side in sizes)


def _bounds(name: str, pair: tuple[float, float], most: float) -> tuple[float, float]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and 0 < pair[0] <= pair[1]):
        raise ArgumentError(f"{name} must be (least, most), both above 0; got {pair!r}")
    return check_real(name, pair[0], 0, most), check_real(name, pair[1], 0, most)


def _images(images: ArrayLike) -> jax.Array:
    if (x := to_array(images)).ndim != 4:
        raise ShapeError(
            f"expected images of shape (batch, height, width, channels); got {x.shape}"
        )
    return x
