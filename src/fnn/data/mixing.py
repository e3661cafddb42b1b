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
    """Blend each example with the one before it in the batch, and blend their labels alike.

    Call it inside an objective. In evaluation mode nothing is blended. As in torchvision, one
    blending weight is drawn for the whole batch and neighbours are paired, so shuffle the data.

    Args:
        model: The bound model, which is the one that the objective receives. It supplies the mode
            and the random key.
        inputs: The examples, `(batch, ...)`.
        labels: Class indices, `(batch,)`, or probabilities, `(batch, classes)`.
        classes: The number of classes, at least 2.
        alpha: The weight is drawn from Beta(`alpha`, `alpha`). At 1 it is uniform, and near 0 one
            of the two examples prevails.

    Returns:
        The blended inputs, as floats in the same shape, and probabilities, `(batch, classes)`,
        which `fnn.losses.cross_entropy` takes as labels.

    Raises:
        ShapeError: `labels` has neither of those forms.
        ArgumentError: `alpha` is not above 0, `classes` is below 2, or a label is out of range.
            Under `jax.jit`, such a label gives NaN instead.
        EffectError: `model` is not bound, or is training without a random key.

    >>> def objective(model, batch):
    ...     inputs, targets = fnn.data.mixup(model, *batch, classes=2, alpha=0.2)
    ...     return {"loss": fnn.losses.cross_entropy(model(inputs), targets)}
    >>> ctx = fnn.Context(train=True, key=jax.random.key(0))
    >>> batch = jnp.ones((4, 3)), jnp.array([0, 1, 1, 0])
    >>> (inputs, targets), _ = fnn.call(fnn.data.mixup, fnn.nn.Identity(), {}, ctx, *batch, 2)
    >>> inputs.shape, targets.shape
    ((4, 3), (4, 2))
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
    """Paste into each image a box from the one before it, and blend their labels by area.

    Call it inside an objective. In evaluation mode nothing is pasted. As in torchvision, one box is
    drawn for the whole batch and neighbours are paired, so shuffle the data.

    Args:
        model: The bound model, which is the one that the objective receives. It supplies the mode
            and the random keys.
        images: `(batch, height, width, channels)`, with the channels last.
        labels: Class indices, `(batch,)`, or probabilities, `(batch, classes)`.
        classes: The number of classes, at least 2.
        alpha: The box's share of the area is drawn from Beta(`alpha`, `alpha`), before the box is
            clipped to the image. Near 0, the box is either tiny or huge.

    Returns:
        The images, in the same shape and type, and probabilities, `(batch, classes)`, which
        `fnn.losses.cross_entropy` takes as labels.

    Raises:
        ShapeError: `images` does not have four axes, or `labels` has neither of those forms.
        ArgumentError: `alpha` is not above 0, `classes` is below 2, or a label is out of range.
            Under `jax.jit`, such a label gives NaN instead.
        EffectError: `model` is not bound, or is training without a random key.

    >>> def objective(model, batch):
    ...     images, targets = fnn.data.cutmix(model, *batch, classes=2)
    ...     return {"loss": fnn.losses.cross_entropy(model(images), targets)}
    >>> ctx = fnn.Context(train=True, key=jax.random.key(0))
    >>> batch = jnp.ones((4, 8, 8, 3)), jnp.array([0, 1, 1, 0])
    >>> (images, targets), _ = fnn.call(fnn.data.cutmix, fnn.nn.Identity(), {}, ctx, *batch, 2)
    >>> images.shape, targets.shape
    ((4, 8, 8, 3), (4, 2))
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
