"""Normalization layers. Their statistics are taken in at least float32."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.checks.arguments import check_int, check_real
from fnn.core.declarations import Buffer, Initializer, param
from fnn.core.dtypes import floating, widened
from fnn.core.effects import is_training
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module
from fnn.init import Constant
from fnn.ops.convolution import check_channels
from fnn.ops.normalization import (
    affine,
    batch_norm,
    group_norm,
    layer_norm,
    rms_norm,
    running_norm,
    standardize_across,
)
from fnn.parallel.replicas import replica_count


class Norm(Module, keeps_precision=True):
    """What the norms share: a weight and a bias for each feature, which stay in full precision."""

    def __init__(
        self,
        features: int,
        eps: float,
        weight_init: Initializer | None,
        bias_init: Initializer | None,
        dtype: DTypeLike,
    ) -> None:
        self.features = check_int("features", features)
        self.eps = check_real("eps", eps, 0)
        self.weight = None if weight_init is None else param((features,), weight_init, dtype=dtype)
        self.bias = None if bias_init is None else param((features,), bias_init, dtype=dtype)

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Normalizes `x`. The statistics are computed in at least float32.

        Args:
            x: `(..., features)` for `LayerNorm` and `RMSNorm`, and `(batch, *spatial, features)`
                for `BatchNorm`, `GroupNorm` and `InstanceNorm`. Only `InstanceNorm` needs a spatial
                axis.

        Returns:
            An array of the same shape, in the type of `x`, or in float32 if `x` holds integers.

        Raises:
            ShapeError: The last axis of `x` is not `features`, a `GroupNorm` gets no batch axis, an
                `InstanceNorm` gets only one position, or a `BatchNorm` in training gets fewer than
                two values for each channel.
            ArgumentError: In training, no enclosing transform has the `axis_name` of a `BatchNorm`.
        """
        x = floating(x)
        check_channels(x.shape, self.features)
        return self._normalize(widened(x)).astype(x.dtype)

    def _weight_and_bias(self, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
        weight, bias = (
            jnp.full(self.features, default, dtype) if given is None else given.astype(dtype)
            for given, default in ((self.weight, 1), (self.bias, 0))
        )
        return weight, bias

    def _normalize(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError


class LayerNorm(Norm):
    """Normalizes the last axis to mean 0 and variance 1, and then scales and shifts it.

    It computes `(x - mean) / sqrt(var + eps) * weight + bias`, where `mean` and the biased variance
    `var` are taken over the last axis. The parameters `weight` and `bias` are each `(features,)`.

    Args:
        features: The size of the input's last axis. Unlike PyTorch's `normalized_shape`, it cannot
            cover several axes.
        eps: Added to the variance, to avoid a division by zero.
        affine: Whether the layer has any parameters: PyTorch's `elementwise_affine`.
        bias: Whether an affine layer has `bias` as well as `weight`.
        weight_init, bias_init: The initializers of `weight` and `bias`, by default ones and zeros.
        dtype: The type in which the parameters are stored.

    Raises:
        ArgumentError: `features` is not a positive integer, or `eps` is negative.

    >>> layer = fnn.nn.LayerNorm(2, eps=0.0)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.array([3.0, 5.0]))
    Array([-1.,  1.], dtype=float32)
    """

    def __init__(
        self,
        features: int,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        bias: bool = True,
        weight_init: Initializer = Constant(1.0),
        bias_init: Initializer = Constant(),
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        inits = weight_init if affine else None, bias_init if affine and bias else None
        super().__init__(features, eps, *inits, dtype)

    def _normalize(self, x: jax.Array) -> jax.Array:
        return layer_norm(x, *self._weight_and_bias(x.dtype), self.eps)


class RMSNorm(Norm):
    """Divides the last axis by its root mean square, and then scales it.

    It computes `x / sqrt(mean(x ** 2) + eps) * weight`, where the mean is taken over the last axis.
    The only parameter is `weight`, `(features,)`.

    Args:
        features: The size of the input's last axis.
        eps: Added to the mean square, to avoid a division by zero. PyTorch's default is instead the
            machine epsilon of the float type.
        affine: Whether the layer has `weight`: PyTorch's `elementwise_affine`.
        weight_init: The initializer of `weight`, by default ones.
        dtype: The type in which `weight` is stored.

    Raises:
        ArgumentError: `features` is not a positive integer, or `eps` is negative.

    >>> layer = fnn.nn.RMSNorm(2, eps=0.0)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.array([4.0, -4.0]))
    Array([ 1., -1.], dtype=float32)
    """

    def __init__(
        self,
        features: int,
        *,
        eps: float = 1e-6,
        affine: bool = True,
        weight_init: Initializer = Constant(1.0),
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        super().__init__(features, eps, weight_init if affine else None, None, dtype)

    def _normalize(self, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.weight, self.eps)


class GroupNorm(Norm):
    """Normalizes each group of channels of each example to mean 0 and variance 1.

    For an input of shape `(batch, *spatial, features)`, it computes
    `(x - mean) / sqrt(var + eps) * weight + bias`. Here `mean` and the biased variance `var` are
    taken over all positions and over the channels of one group. The parameters `weight` and `bias`
    are each `(features,)`.

    Args:
        groups: The number of groups, each of which holds `features // groups` consecutive channels.
        features: The number of channels, which is the size of the input's last axis.
        eps: Added to the variance, to avoid a division by zero.
        affine: Whether the layer has `weight` and `bias`.
        weight_init, bias_init: The initializers of `weight` and `bias`, by default ones and zeros.
        dtype: The type in which the parameters are stored.

    Raises:
        ArgumentError: `groups` or `features` is not a positive integer, `groups` does not divide
            `features`, or `eps` is negative.

    >>> layer = fnn.nn.GroupNorm(4, 32)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((8, 5, 5, 32))).shape
    (8, 5, 5, 32)
    """

    def __init__(
        self,
        groups: int,
        features: int,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        weight_init: Initializer = Constant(1.0),
        bias_init: Initializer = Constant(),
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        inits = weight_init if affine else None, bias_init if affine else None
        super().__init__(features, eps, *inits, dtype)
        self.groups = check_int("groups", groups)
        if features % groups:
            raise ArgumentError(f"groups={groups} must divide features={features}")

    def _normalize(self, x: jax.Array) -> jax.Array:
        if x.ndim < 2:
            raise ShapeError(f"expected an input of shape (batch, ..., features); got {x.shape}")
        return affine(group_norm(x, self.groups, self.eps), self.weight, self.bias)


class InstanceNorm(GroupNorm):
    """Normalizes each channel of each example to mean 0 and variance 1 over its positions.

    For an input of shape `(batch, *spatial, features)`, it computes `(x - mean) / sqrt(var + eps)`,
    where `mean` and the biased variance `var` are taken over the spatial axes. It keeps no running
    statistics, and so does the same in training and in evaluation.

    Args:
        features: The number of channels, which is the size of the input's last axis.
        eps: Added to the variance, to avoid a division by zero.
        affine: Whether to multiply the result by a parameter `weight` and add a parameter `bias`,
            each `(features,)`. As in PyTorch, the default is not to.
        weight_init, bias_init: The initializers of `weight` and `bias`, by default ones and zeros.
        dtype: The type in which the parameters are stored.

    Raises:
        ArgumentError: `features` is not a positive integer, or `eps` is negative.

    >>> fnn.nn.InstanceNorm(1, eps=0.0).apply({}, jnp.array([[[3.0], [5.0]]])).ravel()
    Array([-1.,  1.], dtype=float32)
    """

    def __init__(
        self,
        features: int,
        *,
        eps: float = 1e-5,
        affine: bool = False,
        weight_init: Initializer = Constant(1.0),
        bias_init: Initializer = Constant(),
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        super().__init__(
            features,
            features,
            eps=eps,
            affine=affine,
            weight_init=weight_init,
            bias_init=bias_init,
            dtype=dtype,
        )

    def _normalize(self, x: jax.Array) -> jax.Array:
        if math.prod(x.shape[1:-1]) == 1:
            raise ShapeError(
                f"expected (batch, *spatial, features) with more than one position; got {x.shape}"
            )
        return super()._normalize(x)


class BatchNorm(Norm):
    """Normalizes each channel over the batch and over any spatial axes.

    It stands for PyTorch's `BatchNorm1d`, `BatchNorm2d` and `BatchNorm3d`. For an input of shape
    `(batch, *spatial, features)`, it computes `(x - mean) / sqrt(var + eps) * weight + bias`. The
    parameters are `weight` and `bias`. The buffers are the running statistics `mean` and `var`,
    which start at 0 and 1. All four are `(features,)`.

    Training uses the batch's mean and biased variance, and moves the buffers towards that mean and
    the unbiased variance, as PyTorch does. Evaluation uses the buffers. Since `apply` takes no
    buffers, call the layer with `fnn.predict` or `run`.

    When a placement splits the batch over several devices, the statistics are still those of the
    whole batch, so nothing like `SyncBatchNorm` is needed.

    Args:
        features: The number of channels, which is the size of the input's last axis.
        momentum: The batch's share in each update, `buffer += momentum * (statistic - buffer)`.
            This is PyTorch's convention. Flax's `momentum` is one minus this.
        eps: Added to the variance, to avoid a division by zero.
        affine: Whether the layer has `weight` and `bias`.
        axis_name: The name of an axis of an enclosing `jax.shard_map` or `jax.vmap`, over which the
            statistics are taken too. Leave it out under a placement.
        weight_init, bias_init: The initializers of `weight` and `bias`, by default ones and zeros.
        dtype: The type in which the parameters are stored. The buffers are in at least float32.

    Raises:
        ArgumentError: `features` is not a positive integer, `momentum` is not a number from 0 to 1,
            or `eps` is negative.

    >>> layer = fnn.nn.BatchNorm(1)
    >>> ctx = fnn.Context(train=True, buffers=layer.init_buffers())
    >>> y, ctx = layer.run(layer.init(jax.random.key(0)), ctx, jnp.array([[4.0], [6.0]]))
    >>> ctx.buffers["mean"]
    Array([0.5], dtype=float32)
    """

    def __init__(
        self,
        features: int,
        *,
        momentum: float = 0.1,
        eps: float = 1e-5,
        affine: bool = True,
        axis_name: str | None = None,
        weight_init: Initializer = Constant(1.0),
        bias_init: Initializer = Constant(),
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        inits = weight_init if affine else None, bias_init if affine else None
        super().__init__(features, eps, *inits, dtype)
        self.axis_name = axis_name
        self.momentum = check_real("momentum", momentum, 0, 1)
        wide = jnp.promote_types(dtype, jnp.float32)
        self.mean = Buffer((features,), Constant(), dtype=wide)
        self.var = Buffer((features,), Constant(1.0), dtype=wide)

    def _normalize(self, x: jax.Array) -> jax.Array:
        if not is_training(self):
            statistics = self.mean.value, self.var.value
            return running_norm(x, self.weight, self.bias, *statistics, self.eps)
        count = math.prod(x.shape[:-1]) * (replica_count(self.axis_name) if self.axis_name else 1)
        if count in (0, 1):
            raise ShapeError(
                f"training needs more than one value for each channel; got shape {x.shape}. "
                "If this is a last batch of one example, pass drop_last=True to Batches."
            )
        y: jax.Array
        if self.axis_name:
            y, mean, var = standardize_across(x, self.axis_name, self.eps)
            y = affine(y, self.weight, self.bias)
        else:
            y, mean, var = batch_norm(x, *self._weight_and_bias(x.dtype), self.eps)
        unbiased = var * (jnp.asarray(count, x.dtype) / jnp.asarray(count - 1, x.dtype))
        self.mean.set(self.mean.value + self.momentum * (mean - self.mean.value))
        self.var.set(self.var.value + self.momentum * (unbiased - self.var.value))
        return y
