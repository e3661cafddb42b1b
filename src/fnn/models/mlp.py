"""The multilayer perceptron."""

import itertools
from collections.abc import Callable, Sequence

import jax
from jax.typing import ArrayLike

from fnn import nn
from fnn.checks.arguments import check_int
from fnn.core.errors import ArgumentError
from fnn.core.module import Module
from fnn.nn.dropout import check_rate


class MLP(Module):
    """A multilayer perceptron: Linear layers with an activation and dropout between them.

    Nothing follows the last layer, so a classifier gives logits. The layers are at the paths
    `layers/0`, `layers/1` and so on.

    Args:
        sizes: The width of the input, of each hidden layer, and of the output.
        activation: The function or layer that follows each hidden layer.
        dropout: The share of the hidden activations that is zeroed in training.

    Raises:
        ArgumentError: `sizes` is not a list of at least two positive integers, or `dropout` is not
            between 0 and 1.

    >>> model = fnn.models.MLP([784, 256, 10])
    >>> model.apply(model.init(jax.random.key(0)), jnp.ones((2, 784))).shape
    (2, 10)
    """

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        activation: Callable[[jax.Array], jax.Array] = nn.ReLU(),
        dropout: float = 0.0,
    ) -> None:
        if not isinstance(sizes, Sequence) or len(sizes) < 2:
            raise ArgumentError(f"sizes lists the widths from input to output; got {sizes!r}")
        sizes = [check_int(f"sizes[{i}]", size) for i, size in enumerate(sizes)]
        self.layers = [nn.Linear(*pair) for pair in itertools.pairwise(sizes)]
        self.activation = activation
        self.drop = nn.Dropout(check_rate("dropout", dropout))

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Apply the layers to the last axis of `x`.

        Args:
            x: Features, `(..., sizes[0])`. Flatten images first.

        Returns:
            The last layer's output, `(..., sizes[-1])`.

        Raises:
            ShapeError: The last axis of `x` does not have the size `sizes[0]`.
        """
        for layer in self.layers[:-1]:
            x = self.drop(self.activation(layer(x)))
        return self.layers[-1](x)
