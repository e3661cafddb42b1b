"""Convolution layers."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.core.declarations import Initializer, param
from fnn.core.dtypes import floating
from fnn.core.errors import ArgumentError, check_choice, check_int
from fnn.core.module import Module
from fnn.init import Constant, Kaiming
from fnn.ops.convolution import Algorithm, conv
from fnn.ops.windows import Padding, Sizes, check_padding, per_axis


class Conv(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: Sizes,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        weight_init: Initializer = Kaiming(),
        bias_init: Initializer = Constant(),
        dtype: DTypeLike = jnp.float32,
        algorithm: Algorithm = "auto",
    ) -> None:
        self.in_channels = check_int("in_channels", in_channels)
        self.out_channels = check_int("out_channels", out_channels)
        self.window = per_axis("window", window, self._rank)
        self.stride = per_axis("stride", stride, self._rank)
        self.padding = check_padding(padding, self._rank)
        self.dilation = per_axis("dilation", dilation, self._rank)
        self.groups = check_int("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ArgumentError(
                f"groups={groups} must divide both in_channels={in_channels} and "
                f"out_channels={out_channels}"
            )
        check_choice("algorithm", algorithm, ["auto", "direct"])
        self.algorithm: Algorithm = algorithm
        shape = (*self.window, in_channels // groups, out_channels)
        self.weight = param(shape, weight_init, dtype=dtype)
        self.bias = param((out_channels,), bias_init, dtype=dtype) if bias else None

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = floating(x, self.weight.dtype)
        y = conv(
            x,
            self.weight.astype(x.dtype),
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            algorithm=self.algorithm,
        )
        return y if self.bias is None else y + self.bias.astype(x.dtype)


class Conv2d(Conv):
    """A convolution over `(..., height, width, in_channels)`. See `fnn.ops.conv` for the options.

    `weight` is `(*window, in_channels // groups, out_channels)`. It starts He-normal, and the bias
    at zero. `groups=in_channels` makes it depthwise.

    >>> layer = fnn.nn.Conv2d(3, 16, 3, padding="SAME")
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((8, 32, 32, 3))).shape
    (8, 32, 32, 16)
    """

    _rank = 2
