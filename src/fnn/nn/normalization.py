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
    """Normalizes the last axis of `(..., features)` to mean 0 and variance 1.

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
    """Divides the last axis of `(..., features)` by its root mean square. It has no bias.

    PyTorch's default `eps` is the float type's own.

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
    """Normalizes each example of `(batch, ..., features)` within each of `groups` sets of channels.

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
    """Normalizes each channel of each example of `(batch, *spatial, features)` over its positions.

    As in PyTorch, it has no weight and bias unless `affine`. It keeps no running statistics.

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
    """Normalizes each channel of `(batch, ..., features)` over all the other axes.

    Training uses the batch's statistics, and moves the buffers `mean` and `var` a share `momentum`
    of the way to them, as PyTorch does (Flax's `momentum` is one minus this). Evaluation uses the
    buffers.

    Under a placement it sees the whole batch as it is. Under `jax.shard_map` or a named `jax.vmap`,
    `axis_name` has it take the statistics over that axis too.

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
