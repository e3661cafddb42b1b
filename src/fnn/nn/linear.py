"""The dense layer."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.checks.arguments import check_int
from fnn.core.declarations import Initializer, param
from fnn.core.dtypes import floating
from fnn.core.module import Module
from fnn.init import Constant, Xavier
from fnn.ops.convolution import check_channels
from fnn.ops.products import add_shared, dense


class Linear(Module):
    """A dense layer, which computes `x @ weight + bias`.

    The parameters are `weight`, `(in_features, out_features)`, and `bias`, `(out_features,)`. The
    weight is the transpose of PyTorch's.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        bias: Whether the layer has a bias.
        weight_init, bias_init: The initializers of `weight` and `bias`. By default the weight is
            Xavier-uniform and the bias is zero, whereas PyTorch draws both uniformly between
            `±1 / sqrt(in_features)`.
        dtype: The type in which the parameters are stored.

    Raises:
        ArgumentError: `in_features` or `out_features` is not a positive integer.

    >>> layer = fnn.nn.Linear(13, 1)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((20, 13))).shape
    (20, 1)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        weight_init: Initializer = Xavier(),
        bias_init: Initializer = Constant(),
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.in_features = check_int("in_features", in_features)
        self.out_features = check_int("out_features", out_features)
        self.weight = param((in_features, out_features), weight_init, dtype=dtype)
        self.bias = param((out_features,), bias_init, dtype=dtype) if bias else None

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Applies the layer along the last axis.

        Args:
            x: `(..., in_features)`.

        Returns:
            `(..., out_features)`, in the type of `x`, or in that of `weight` if `x` holds integers.

        Raises:
            ShapeError: The last axis of `x` is not `in_features`.
        """
        return self._affine(floating(x, self.weight.dtype), self.weight)

    def _affine(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        check_channels(x.shape, self.in_features)
        return add_shared(dense(x, weight.astype(x.dtype)), self.bias)
