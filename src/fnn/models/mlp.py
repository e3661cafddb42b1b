"""The multilayer perceptron."""

import itertools
from collections.abc import Callable, Sequence

import jax
from jax.typing import ArrayLike

from fnn import nn
from fnn.core.errors import ArgumentError
from fnn.core.module import Module


class MLP(Module):
    """Linear `layers` from `(..., sizes[0])` to `(..., sizes[-1])`, with activations between them.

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
        self.layers = [nn.Linear(*pair) for pair in itertools.pairwise(sizes)]
        self.activation = activation
        self.drop = nn.Dropout(dropout)

    def __call__(self, x: ArrayLike) -> jax.Array:
        for layer in self.layers[:-1]:
            x = self.drop(self.activation(layer(x)))
        return self.layers[-1](x)
