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
        """Declares the layer's parameters.

        Args:
            in_channels: The size of the input's last axis.
            out_channels: The size of the output's last axis.
            window: The kernel's size, as one integer or one for each spatial axis. This is
                PyTorch's `kernel_size`.
            stride: The step between windows, in the same form.
            padding: The cells added at both ends of each spatial axis. Give one integer, or an
                integer or a `(before, after)` pair for each axis. "VALID" adds none. "SAME" adds
                enough to give `ceil(size / stride)` outputs, with any odd cell at the end.
            padding_mode: What the added cells hold. The choices are "zeros"; "reflect", which
                mirrors the input about its border cell; "replicate", which repeats that cell; and
                "circular", which wraps around.
            dilation: The step between the cells of a window, as one integer or one for each axis.
            groups: The number of groups into which the channels are split. Each group of outputs
                sees only its own group of inputs, so `groups=in_channels` is a depthwise
                convolution.
            bias: Whether the layer has a bias.
            weight_init, bias_init: The initializers of `weight` and `bias`. By default the weight
                is He-normal and the bias is zero, whereas PyTorch draws both uniformly between
                `±1 / sqrt(fan_in)`.
            dtype: The type in which the parameters are stored.
            algorithm: On the CPU, "auto" may use Winograd's faster method on tiles of 6×6 pixels.
                Its rounding error is relative to the largest value in a tile, and a NaN spreads
                over the whole tile. "direct" sums exactly the products of the definition.
                Accelerators always use XLA's own convolution.

        Raises:
            ArgumentError: A size or an option is malformed, or `groups` does not divide both
                `in_channels` and `out_channels`.
        """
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
        """Applies the convolution, or the transposed convolution, and adds the bias.

        Args:
            x: `(..., *spatial, in_channels)`, with one, two or three spatial axes, as the class's
                name says. There may be any number of batch axes, or none.

        Returns:
            `(..., *new_spatial, out_channels)`, in the type of `x`, or in that of `weight` if `x`
                holds integers. Let `span` be `dilation * (window - 1) + 1`. A convolution turns an
                axis of `size` cells into `(size + before + after - span) // stride + 1`, and a
                transposed one turns it into
                `(size - 1) * stride + span - before - after + output_padding`.

        Raises:
            ShapeError: `x` has too few axes, its last axis is not `in_channels`, or it is too small
                to give any output or to be padded in `padding_mode`.
        """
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
        """Declares the layer's parameters.

        Args:
            in_channels: The size of the input's last axis.
            out_channels: The size of the output's last axis.
            window: The kernel's size, as one integer or one for each spatial axis. This is
                PyTorch's `kernel_size`.
            output_padding: The cells added at the far end of each spatial axis of the output, in
                the same form.
            **options: `stride`, `padding`, `dilation`, `groups`, `bias`, `weight_init`,
                `bias_init`, `dtype` and `algorithm`, with the forms and the defaults that they have
                in `Conv2d`. Here `stride`, by default 1, is the step between windows in the output.
                `padding`, by default 0, is the number of cells cut from each end of the output, and
                "SAME" gives `size * stride` cells. By default the weight is He-normal and the bias
                is zero, whereas PyTorch draws both uniformly between `±1 / sqrt(fan_in)`.

        Raises:
            ArgumentError: A size or an option is malformed, `groups` does not divide both numbers
                of channels, `output_padding` is combined with `padding="SAME"`, or a `padding_mode`
                other than "zeros" is given.
        """
        super().__init__(in_channels, out_channels, window, **options)
        self.output_padding = per_axis("output_padding", output_padding, self._rank, 0)
        if self.padding_mode != "zeros":
            raise ArgumentError("the padding of a transposed convolution crops, and so has no mode")
        if self.padding == "SAME" and any(self.output_padding):
            raise ArgumentError("output_padding cannot be combined with padding='SAME'")

    def _operation(self) -> Callable[..., jax.Array]:
        return functools.partial(conv_transpose, output_padding=self.output_padding)


class Conv1d(Conv):
    """A convolution over sequences, `(..., length, in_channels)`.

    With a stride and a dilation of 1, and `x` already padded, it computes the cross-correlation::

        y[t] = bias + sum(x[t + i] @ weight[i] for each i in the window)

    The parameters are `weight`, `(*window, in_channels // groups, out_channels)`, and `bias`,
    `(out_channels,)`. PyTorch's weight is `(out_channels, in_channels // groups, *window)`, and its
    inputs have their channels first. `padding=[(dilation * (window - 1), 0)]` makes the layer
    causal.

    >>> layer = fnn.nn.Conv1d(1, 1, 2, padding=[(1, 0)], weight_init=fnn.init.Constant(1.0))
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.array([[1.0], [2.0], [3.0]])).ravel()
    Array([1., 3., 5.], dtype=float32)
    """

    _rank = 1


class Conv2d(Conv):
    """A convolution over images, `(..., height, width, in_channels)`.

    With a stride and a dilation of 1, and `x` already padded, it computes the cross-correlation::

        y[h, w] = bias + sum(x[h + i, w + j] @ weight[i, j] for each i, j in the window)

    The parameters are `weight`, `(*window, in_channels // groups, out_channels)`, and `bias`,
    `(out_channels,)`. PyTorch's weight is `(out_channels, in_channels // groups, *window)`, and its
    inputs have their channels first.

    >>> layer = fnn.nn.Conv2d(3, 16, 3, padding="SAME")
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((8, 32, 32, 3))).shape
    (8, 32, 32, 16)
    """

    _rank = 2


class Conv3d(Conv):
    """A convolution over volumes, `(..., depth, height, width, in_channels)`.

    With a stride and a dilation of 1, and `x` already padded, it computes the cross-correlation::

        y[d, h, w] = bias + sum(x[d + i, h + j, w + k] @ weight[i, j, k] for each i, j, k)

    The parameters are `weight`, `(*window, in_channels // groups, out_channels)`, and `bias`,
    `(out_channels,)`. PyTorch's weight is `(out_channels, in_channels // groups, *window)`, and its
    inputs have their channels first.

    >>> layer = fnn.nn.Conv3d(1, 2, 3)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((1, 4, 5, 5, 1))).shape
    (1, 2, 3, 3, 2)
    """

    _rank = 3


class ConvTranspose1d(ConvTranspose):
    """A transposed convolution over sequences, `(..., length, in_channels)`.

    This is the gradient of a convolution with respect to its input. Each input cell is multiplied
    by `weight` and added to a window of the output, and then `bias` is added. The parameters are
    `weight`, `(*window, in_channels // groups, out_channels)`, and `bias`, `(out_channels,)`.
    PyTorch's weight is `(in_channels, out_channels // groups, *window)`, and its inputs have their
    channels first.

    >>> layer = fnn.nn.ConvTranspose1d(1, 1, 2, stride=2, weight_init=fnn.init.Constant(1.0))
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.array([[1.0], [2.0]])).ravel()
    Array([1., 1., 2., 2.], dtype=float32)
    """

    _rank = 1


class ConvTranspose2d(ConvTranspose):
    """A transposed convolution over images, `(..., height, width, in_channels)`.

    This is the gradient of a convolution with respect to its input. Each input cell is multiplied
    by `weight` and added to a window of the output, and then `bias` is added. The parameters are
    `weight`, `(*window, in_channels // groups, out_channels)`, and `bias`, `(out_channels,)`.
    PyTorch's weight is `(in_channels, out_channels // groups, *window)`, and its inputs have their
    channels first.

    >>> layer = fnn.nn.ConvTranspose2d(16, 3, 4, stride=2, padding=1)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((8, 16, 16, 16))).shape
    (8, 32, 32, 3)
    """

    _rank = 2


class ConvTranspose3d(ConvTranspose):
    """A transposed convolution over volumes, `(..., depth, height, width, in_channels)`.

    This is the gradient of a convolution with respect to its input. Each input cell is multiplied
    by `weight` and added to a window of the output, and then `bias` is added. The parameters are
    `weight`, `(*window, in_channels // groups, out_channels)`, and `bias`, `(out_channels,)`.
    PyTorch's weight is `(in_channels, out_channels // groups, *window)`, and its inputs have their
    channels first.

    >>> layer = fnn.nn.ConvTranspose3d(2, 1, 2, stride=2)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((1, 2, 3, 3, 2))).shape
    (1, 4, 6, 6, 1)
    """

    _rank = 3
