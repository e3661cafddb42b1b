"""The two-block convolutional network for 28x28 grey images."""

import math

import jax
from jax.typing import ArrayLike

from fnn import nn
from fnn.checks.arguments import check_int
from fnn.core.module import Module
from fnn.init import Normal
from fnn.interop.conventions import TorchConvention
from fnn.ops import max_pool


class LeNet(Module):
    """A small convolutional classifier for grey images of 28x28 pixels, such as MNIST's.

    It has two 5x5 convolutions, of 20 and 50 channels, and then one Linear layer. Each convolution
    is followed by ReLU and 2x2 max pooling.

    Args:
        classes: The number of logits for each image.

    Raises:
        ArgumentError: `classes` is not a positive integer.

    >>> model = fnn.models.LeNet()
    >>> model.apply(model.init(jax.random.key(0)), jnp.zeros((2, 28, 28, 1))).shape
    (2, 10)
    """

    torch_convention = TorchConvention(flattened={"fc": 50})

    def __init__(self, classes: int = 10) -> None:
        self.conv1 = nn.Conv2d(1, 20, 5)
        self.conv2 = nn.Conv2d(20, 50, 5)
        spread = math.sqrt(2 / (800**2 * check_int("classes", classes)))
        self.fc = nn.Linear(800, classes, weight_init=Normal(0.0, spread))

    def __call__(self, images: ArrayLike) -> jax.Array:
        """Score each image for each class.

        Args:
            images: `(..., 28, 28, 1)`. The channel comes last, unlike in PyTorch.

        Returns:
            Logits, `(..., classes)`.

        Raises:
            ShapeError: The images have more than one channel, or a size that does not leave 4x4
                feature maps for the Linear layer.
        """
        x = max_pool(jax.nn.relu(self.conv1(images)), (2, 2))
        x = max_pool(jax.nn.relu(self.conv2(x)), (2, 2))
        return self.fc(jax.lax.collapse(x, -3))
