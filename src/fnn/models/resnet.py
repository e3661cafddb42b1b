"""Residual networks. Layers have the names that they have in timm and torchvision."""

import jax
from jax.typing import ArrayLike

from fnn import nn
from fnn.checks.arguments import check_int
from fnn.core.errors import ArgumentError
from fnn.core.module import Module
from fnn.core.rewriting import modules
from fnn.init import Kaiming
from fnn.models.source import Source

# The number of blocks in each stage. The networks with three stages are for small images.
_STAGES = {18: (2, 2, 2, 2), 20: (3, 3, 3), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}
_STAGES |= {101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


def _conv(inputs: int, outputs: int, window: int, stride: int = 1) -> nn.Conv2d:
    init = Kaiming(mode="fan_out")
    return nn.Conv2d(
        inputs, outputs, window, stride=stride, padding=window // 2, bias=False, weight_init=init
    )


def _shortcut(inputs: int, outputs: int, stride: int) -> Module:
    if inputs == outputs and stride == 1:
        return nn.Identity()
    return nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm(outputs))


class BasicBlock(Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        self.conv1, self.bn1 = _conv(inputs, width, 3, stride), nn.BatchNorm(width)
        self.conv2, self.bn2 = _conv(width, width, 3), nn.BatchNorm(width)
        self.downsample = _shortcut(inputs, width, stride)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = jax.nn.relu(self.bn1(self.conv1(x)))
        return jax.nn.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        self.conv1, self.bn1 = _conv(inputs, width, 1), nn.BatchNorm(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride), nn.BatchNorm(width)
        self.conv3, self.bn3 = _conv(width, 4 * width, 1), nn.BatchNorm(4 * width)
        self.downsample = _shortcut(inputs, 4 * width, stride)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = jax.nn.relu(self.bn1(self.conv1(x)))
        y = jax.nn.relu(self.bn2(self.conv2(y)))
        return jax.nn.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet(Module):
    """A residual network that classifies images, with random weights.

    Its layers have the names that they have in timm and torchvision. Where a block changes the
    shape of its input, the shortcut is a 1x1 convolution and a BatchNorm. The statistics of
    BatchNorm are buffers, so run the model with `fnn.predict` rather than `apply`. For trained
    weights, use `pretrained`.

    Args:
        depth: 18, 34, 50, 101 or 152 for the ImageNet networks, or 20 for the small network that
            is made for 32x32 images.
        classes: The number of logits for each image. With 0, the model has no classifier and gives
            the pooled features.
        in_channels: The number of channels in an image.

    Raises:
        ArgumentError: `depth` is none of those, or `classes` or `in_channels` is out of range.

    >>> fnn.summary(fnn.models.ResNet(50)).parameters
    25557032
    """

    def __init__(self, depth: int, classes: int = 1000, *, in_channels: int = 3) -> None:
        if depth not in _STAGES:
            raise ArgumentError(f"depth must be one of {[*_STAGES]}; got {depth!r}")
        classes = check_int("classes", classes, 0)
        small = len(_STAGES[depth]) == 3
        block, expansion = (Bottleneck, 4) if depth >= 50 else (BasicBlock, 1)
        channels = base = 16 if small else 64
        self.conv1 = _conv(in_channels, base, 3) if small else _conv(in_channels, base, 7, 2)
        self.bn1 = nn.BatchNorm(base)
        self.maxpool = nn.Identity() if small else nn.MaxPool2d(3, stride=2, padding=1)
        self._stages = [f"layer{i + 1}" for i in range(len(_STAGES[depth]))]
        for i, (name, count) in enumerate(zip(self._stages, _STAGES[depth], strict=True)):
            blocks = []
            for j in range(count):
                blocks.append(block(channels, base << i, 2 if i and not j else 1))
                channels = expansion * base << i
            setattr(self, name, nn.Sequential(*blocks))
        self.pool = nn.GlobalAvgPool()
        self.fc = nn.Linear(channels, classes) if classes else nn.Identity()
        self._source = Source()

    def __call__(self, images: ArrayLike) -> jax.Array:
        """Score each image for each class.

        Args:
            images: `(..., height, width, in_channels)`, of any height and width. The channels come
                last, unlike in PyTorch.

        Returns:
            Logits, `(..., classes)`. With `classes=0` it is the features, `(..., features)`, of
            which there are 64 at depth 20, 512 at depths 18 and 34, and otherwise 2048.

        Raises:
            ShapeError: The last axis of `images` does not have the size `in_channels`.
        """
        x = self.maxpool(jax.nn.relu(self.bn1(self.conv1(images))))
        for name in self._stages:
            x = getattr(self, name)(x)
        # `fnn.replace` may have made this a network for sounds or volumes.
        if x.ndim == 4 or not any(isinstance(layer, nn.Conv2d) for _, layer in modules(self)):
            return self.fc(self.pool(x))
        y = self.fc(self.pool(x.reshape(-1, *x.shape[-3:])))  # the pool takes one batch axis
        return y.reshape(*x.shape[:-3], *y.shape[1:])
