"""The models that a config can name, each sized from an example's shape and the outputs."""

import math
from collections.abc import Callable, Sequence

from fnn import models, nn
from fnn.core.errors import ArgumentError
from fnn.core.module import Module

Shape = tuple[int, ...]


def linear(shape: Shape, outputs: int, /) -> Module:
    return _flattened(shape, nn.Linear(math.prod(shape), outputs))


def mlp(
    shape: Shape, outputs: int, /, hidden: Sequence[int] = (64, 64), dropout: float = 0.0
) -> Module:
    return _flattened(shape, models.MLP([math.prod(shape), *hidden, outputs], dropout=dropout))


def cnn(
    shape: Shape, outputs: int, /, channels: Sequence[int] = (16, 32, 64), dropout: float = 0.0
) -> Module:
    height, width, depth = _image(shape, "cnn")
    layers: dict[str, Module] = {}
    for i, count in enumerate(channels, 1):
        layers[f"conv{i}"] = nn.Conv2d(depth, count, 3, padding=1)
        layers[f"act{i}"] = nn.ReLU()
        if min(height, width) > 1:
            layers[f"pool{i}"] = nn.MaxPool2d(2)
            height, width = height // 2, width // 2
        depth = count
    size = min(height, 4), min(width, 4)
    if size != (height, width):
        layers["shrink"] = nn.AdaptiveAvgPool(size)
    fc = nn.Linear(math.prod(size) * depth, outputs)
    return nn.Sequential(**layers, flatten=nn.Flatten(), drop=nn.Dropout(dropout), fc=fc)


def lenet(shape: Shape, outputs: int, /) -> Module:
    if shape != (28, 28, 1):
        raise ArgumentError(
            f"model.name 'lenet' needs 28x28 grey images; the data has shape {shape}"
        )
    return models.LeNet(outputs)


def resnet(shape: Shape, outputs: int, /, depth: int = 20) -> Module:
    return models.ResNet(depth, outputs, in_channels=_image(shape, "resnet")[2])


BY_NAME: dict[str, Callable[..., Module]] = {
    "linear": linear,
    "mlp": mlp,
    "cnn": cnn,
    "lenet": lenet,
    "resnet": resnet,
}


def _flattened(shape: Shape, model: Module) -> Module:
    return model if len(shape) == 1 else nn.Sequential(flatten=nn.Flatten(), fc=model)


def _image(shape: Shape, name: str) -> Shape:
    if len(shape) != 3:
        raise ArgumentError(f"model.name {name!r} needs images; the data has shape {shape}")
    return shape
