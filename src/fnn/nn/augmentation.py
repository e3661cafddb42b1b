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
    """Pads images with zeros, and cuts a box of a fixed size out of each.

    In training, each image's box is at a random place of its own. In evaluation, the box is at the
    centre, whereas torchvision's `RandomCrop` is always random.

    Args:
        size: The size of the box, as one integer or `(height, width)`.
        padding: The number of zero pixels added on each of the four sides before cutting.

    Raises:
        ArgumentError: `size` is not one or two positive integers, or `padding` is not an integer of
            at least 0.

    >>> fnn.nn.RandomCrop(24, padding=2).apply({}, jnp.ones((8, 28, 28, 1))).shape
    (8, 24, 24, 1)
    """

    def __init__(self, size: int | tuple[int, int], *, padding: int = 0) -> None:
        self.size = _sides(size)
        self.padding = check_int("padding", padding, 0)

    def __call__(self, images: ArrayLike) -> jax.Array:
        """Crops each image.

        Args:
            images: `(batch, height, width, channels)`.

        Returns:
            `(batch, *size, channels)`, in the type of `images`.

        Raises:
            ShapeError: `images` does not have four axes, or the padded images are smaller than
                `size`.
            EffectError: In training, the `fnn.Context` has no random key.
        """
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
    """Cuts a box of random area and shape out of each image, and resizes it to `size`.

    In training, each image gets its own box, drawn as in torchvision. In evaluation, or if none of
    ten draws fits in the image, the box is the largest central one whose shape is within `ratio`.
    The resizing is bilinear and antialiased.

    Args:
        size: The size of the result, as one integer or `(height, width)`.
        scale: The smallest and the largest share of the image's area that a box may cover.
        ratio: The smallest and the largest value of a box's width divided by its height.

    Raises:
        ArgumentError: `size` is not one or two positive integers, `scale` or `ratio` is not an
            ordered pair of positive numbers, or `scale` goes above 1.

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
        """Crops and resizes each image.

        Args:
            images: `(batch, height, width, channels)`.

        Returns:
            `(batch, *size, channels)`, in the type of `images`. Integer images become float32, and
                their values are not rescaled.

        Raises:
            ShapeError: `images` does not have four axes.
            EffectError: In training, the `fnn.Context` has no random key.
        """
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
    """In training, mirrors each image with probability 1/2. In evaluation, nothing changes.

    Args:
        vertical: Swap the top and the bottom, instead of the left and the right.

    >>> ctx = fnn.Context(train=True, key=jax.random.key(0))
    >>> images = jnp.tile(jnp.array([1, 2]).reshape(1, 1, 2, 1), (32, 1, 1, 1))
    >>> y, ctx = fnn.nn.RandomFlip().run({}, ctx, images)
    >>> np.unique(y.reshape(32, 2), axis=0).tolist()
    [[1, 2], [2, 1]]
    """

    def __init__(self, *, vertical: bool = False) -> None:
        self.vertical = vertical

    def __call__(self, images: ArrayLike) -> jax.Array:
        """Decides for each image separately whether to mirror it.

        Args:
            images: `(batch, height, width, channels)`.

        Returns:
            Images of the same shape and type.

        Raises:
            ShapeError: `images` does not have four axes.
            EffectError: In training, the `fnn.Context` has no random key.
        """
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
