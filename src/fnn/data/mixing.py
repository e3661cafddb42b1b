"""Blending pairs of examples and their labels, inside an objective."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.arguments import check_int, check_real
from fnn.checks.labels import read_labels
from fnn.checks.values import in_range, nan_unless
from fnn.core.dtypes import floating, to_array
from fnn.core.effects import is_training, next_key
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module


def mixup(
    model: Module, inputs: ArrayLike, labels: ArrayLike, classes: int, *, alpha: float = 1.0
) -> tuple[jax.Array, jax.Array]:
    """In training, each example blended with the one before it, and its label blended alike.

    As in torchvision, the batch has one share, drawn from Beta(`alpha`, `alpha`), so it should be
    shuffled. In evaluation nothing is blended.

    Args:
        model: The bound model, which gives the mode and the key.
        inputs: `(batch, ...)`.
        labels: Integers, `(batch,)`, or probabilities, `(batch, classes)`.
        classes: How many there are.
        alpha: Near 0, one of the two examples prevails.

    Returns:
        The inputs as floats, and probabilities, `(batch, classes)`, for `fnn.losses.cross_entropy`.

    >>> def objective(model, batch):
    ...     images, targets = fnn.data.mixup(model, *batch, classes=10, alpha=0.2)
    ...     return {"loss": fnn.losses.cross_entropy(model(images), targets)}
    """
    x, alpha = floating(inputs), _check_alpha(alpha)
    targets = _probabilities(x, labels, classes)
    if not is_training(model):
        return x, targets
    share = jax.random.beta(next_key(model), alpha, alpha, dtype=jnp.float32)
    return _blend(x, share).astype(x.dtype), _blend(targets, share)


def cutmix(
    model: Module, images: ArrayLike, labels: ArrayLike, classes: int, *, alpha: float = 1.0
) -> tuple[jax.Array, jax.Array]:
    """In training, each image with a box from the one before it, and the labels blended by area.

    As in torchvision, the batch has one box, whose share of the area is drawn from
    Beta(`alpha`, `alpha`) before it is cut to the image. In evaluation nothing is blended.

    Args:
        model: The bound model, which gives the mode and the key.
        images: `(batch, height, width, channels)`.
        labels: Integers, `(batch,)`, or probabilities, `(batch, classes)`.
        classes: How many there are.
        alpha: Near 0, the box is tiny or huge.

    Returns:
        The images, and probabilities, `(batch, classes)`, for `fnn.losses.cross_entropy`.

    >>> def objective(model, batch):
    ...     images, targets = fnn.data.cutmix(model, *batch, classes=10)
    ...     return {"loss": fnn.losses.cross_entropy(model(images), targets)}
    """
    x, alpha = to_array(images), _check_alpha(alpha)
    if x.ndim != 4:
        raise ShapeError(
            f"expected images of shape (batch, height, width, channels); got {x.shape}"
        )
    targets = _probabilities(x, labels, classes)
    if not is_training(model):
        return x, targets
    side = jnp.sqrt(jax.random.beta(next_key(model), alpha, alpha, dtype=jnp.float32))
    rows, columns = (_span(next_key(model), size, side) for size in x.shape[1:3])
    box = rows[:, None] & columns
    return jnp.where(box[..., None], jnp.roll(x, 1, 0), x), _blend(targets, 1 - box.mean())


def _check_alpha(alpha: float) -> float:
    if check_real("alpha", alpha, 0) == 0:
        raise ArgumentError("alpha must be above 0")
    return float(alpha)


def _probabilities(x: jax.Array, labels: ArrayLike, classes: int) -> jax.Array:
    labels = read_labels(jnp.zeros((*x.shape[:1], check_int("classes", classes, 2))), labels)
    if labels.ndim == 2:
        return labels
    one_hot = jax.nn.one_hot(labels, classes, dtype=jnp.float32)
    return nan_unless(in_range(labels, classes)[:, None], one_hot)


def _blend(x: jax.Array, share: jax.Array) -> jax.Array:
    return share * x + (1 - share) * jnp.roll(x, 1, 0)


def _span(key: jax.Array, size: int, side: jax.Array) -> jax.Array:
    """Which cells of one axis are in the box."""
    half = jnp.floor(side * size / 2)
    offsets = jnp.arange(size) - jax.random.randint(key, (), 0, size)
    return (-half <= offsets) & (offsets < half)
