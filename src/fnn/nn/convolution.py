"""Convolution layers."""

import functools
from collections.abc import Callable
from typing import ClassVar, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.checks.arguments import check_choice, check_int
from fnn.core.declarations import Initializer, param
from fnn.core.dtypes import floating
from fnn.core.errors import ArgumentError
from fnn.core.module import Module
from fnn.init import Constant, Kaiming
from fnn.ops.borders import Mode, check_mode, pad
from fnn.ops.convolution import Algorithm, conv, conv_transpose
from fnn.ops.products import add_shared
from fnn.ops.windows import Padding, Sizes, Windows, check_padding, per_axis


class ConvOptions(TypedDict, total=False):
    stride: Sizes
    padding: Padding
    dilation: Sizes
    groups: int
    bias: bool
    weight_init: Initializer
    bias_init: Initializer
    dtype: DTypeLike
    algorithm: Algorithm


class Conv(Module):
    _rank: ClassVar[int]
    padding_mode: Mode = "zeros"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: Sizes,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        padding_mode: Mode = "zeros",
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
        if check_mode("padding_mode", padding_mode) != "zeros":  # or older pickles would differ
            self.padding_mode = padding_mode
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
        x, padding = floating(x, self.weight.dtype), self.padding
        if self.padding_mode != "zeros":
            windows = Windows.over(x.shape, self.window, self.stride, padding, self.dilation)
            x, padding = pad(x, windows.padding, self.padding_mode), "VALID"
        y = self._operation()(
            x,
            self.weight.astype(x.dtype),
            stride=self.stride,
            padding=padding,
            dilation=self.dilation,
            groups=self.groups,
            algorithm=self.algorithm,
        )
        return add_shared(y, self.bias)

    def _operation(self) -> Callable[..., jax.Array]:
        return conv


class ConvTranspose(Conv):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: Sizes,
        *,
        output_padding: Sizes = 0,
        **options: Unpack[ConvOptions],
    ) -> None:
        super().__init__(in_channels, out_channels, window, **options)
        self.output_padding = per_axis("output_padding", output_padding, self._rank, 0)
        if self.padding_mode != "zeros":
            raise ArgumentError("the padding of a transposed convolution crops, and so has no mode")
        if self.padding == "SAME" and any(self.output_padding):
            raise ArgumentError("output_padding cannot be combined with padding='SAME'")

    def _operation(self) -> Callable[..., jax.Array]:
        return functools.partial(conv_transpose, output_padding=self.output_padding)


class Conv1d(Conv):
    """`Conv2d` for `(..., length, in_channels)`. `padding=[(window - 1, 0)]` makes it causal."""

    _rank = 1


class Conv2d(Conv):
    """A convolution over `(..., height, width, in_channels)`. See `fnn.ops.conv` for the options.

    `weight` is `(*window, in_channels // groups, out_channels)`. It starts He-normal, and the bias
    at zero. `groups=in_channels` makes it depthwise. `padding_mode` is a mode of `Pad`.

    >>> layer = fnn.nn.Conv2d(3, 16, 3, padding="SAME")
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((8, 32, 32, 3))).shape
    (8, 32, 32, 16)
    """

    _rank = 2


class Conv3d(Conv):
    """`Conv2d` for `(..., depth, height, width, in_channels)`."""

    _rank = 3


class ConvTranspose1d(ConvTranspose):
    """`ConvTranspose2d` for `(..., length, in_channels)`."""

    _rank = 1


class ConvTranspose2d(ConvTranspose):
    """`fnn.ops.conv_transpose` as a layer, with the options and the weight's shape of `Conv2d`.

    >>> layer = fnn.nn.ConvTranspose2d(16, 3, 4, stride=2, padding=1)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((8, 16, 16, 16))).shape
    (8, 32, 32, 3)
    """

    _rank = 2


class ConvTranspose3d(ConvTranspose):
    """`ConvTranspose2d` for `(..., depth, height, width, in_channels)`."""

    _rank = 3
