"""Normalization layers. Their statistics are taken in at least float32."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.core.declarations import Buffer, Initializer, param
from fnn.core.dtypes import floating, widened
from fnn.core.effects import is_training
from fnn.core.errors import ShapeError, check_int, check_real
from fnn.core.module import Module
from fnn.init import Constant
from fnn.ops.convolution import check_channels


class BatchNorm(Module):
    """Normalizes each channel of `(batch, ..., features)` over all the other axes.

    Training uses the batch's statistics, and moves the buffers `mean` and `var` a share `momentum`
    of the way to them, as PyTorch does (Flax's `momentum` is one minus this). Evaluation uses the
    buffers.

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
        weight_init: Initializer = Constant(1.0),
        bias_init: Initializer = Constant(),
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.features = check_int("features", features)
        self.momentum = check_real("momentum", momentum, 0, 1)
        self.eps = check_real("eps", eps, 0)
        self.weight = param((features,), weight_init, dtype=dtype) if affine else None
        self.bias = param((features,), bias_init, dtype=dtype) if affine else None
        wide = jnp.promote_types(dtype, jnp.float32)
        self.mean = Buffer((features,), Constant(), dtype=wide)
        self.var = Buffer((features,), Constant(1.0), dtype=wide)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = floating(x)
        check_channels(x.shape, self.features)
        wide = widened(x)
        mean, var = self._track(wide) if is_training(self) else (self.mean.value, self.var.value)
        scale = jax.lax.rsqrt(var + self.eps)
        y = (wide - mean) * (scale if self.weight is None else scale * self.weight)
        return (y if self.bias is None else y + self.bias).astype(x.dtype)

    def _track(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        count = math.prod(x.shape[:-1])
        if count in (0, 1):
            raise ShapeError(
                f"training needs more than one value for each channel; got shape {x.shape}. "
                "If this is a last batch of one example, pass drop_last=True to Batches."
            )
        axes = tuple(range(x.ndim - 1))
        mean, var = x.mean(axes), x.var(axes)
        unbiased = var * (jnp.asarray(count, x.dtype) / jnp.asarray(count - 1, x.dtype))
        self.mean.set(self.mean.value + self.momentum * (mean - self.mean.value))
        self.var.set(self.var.value + self.momentum * (unbiased - self.var.value))
        return mean, var
