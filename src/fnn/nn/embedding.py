"""Token embeddings."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.checks.arguments import check_int
from fnn.checks.values import in_range
from fnn.core.declarations import Initializer, param
from fnn.core.dtypes import floating, is_half, to_array, widened
from fnn.core.errors import ShapeError
from fnn.core.module import Module, as_layer
from fnn.core.paths import describe
from fnn.init import Normal
from fnn.ops.convolution import check_channels
from fnn.ops.products import dense


class Embedding(Module):
    """A table that holds a trained vector for each integer id.

    The only parameter is `weight`, `(count, features)`, and the layer computes `weight[ids]`. It
    has no equivalent of PyTorch's `padding_idx`.

    Args:
        count: The number of ids, such as the size of the vocabulary: PyTorch's `num_embeddings`.
        features: The size of each vector: PyTorch's `embedding_dim`.
        weight_init: The initializer of `weight`. The default is standard normal, as in PyTorch.
        dtype: The type in which `weight` is stored.

    Raises:
        ArgumentError: `count` or `features` is not a positive integer.

    >>> layer = fnn.nn.Embedding(100, 8)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.array([[3, 1, 4]])).shape
    (1, 3, 8)
    """

    def __init__(
        self,
        count: int,
        features: int,
        *,
        weight_init: Initializer = Normal(),
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.count = check_int("count", count)
        self.features = check_int("features", features)
        self.weight = param((count, features), weight_init, dtype=dtype)

    def __call__(self, ids: ArrayLike) -> jax.Array:
        """Looks up the vector of each id.

        Args:
            ids: Integers from 0 to `count - 1`, in any shape.

        Returns:
            `(*ids.shape, features)`, in the type of `weight`.

        Raises:
            ShapeError: `ids` are not integers.
            ArgumentError: An id is negative or too large. Under `jax.jit`, its vector is NaN
                instead.
        """
        ids = to_array(ids, "ids")
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ShapeError(f"expected integer ids; got {describe(ids)}")
        ids = ids.astype(jnp.promote_types(ids.dtype, jnp.int32))
        in_range(ids, self.count, "id")
        # Widened, so that the gradient of a frequent id is summed in float32.
        table = widened(self.weight) if is_half(self.weight.dtype) else self.weight
        rows = table.at[ids].get(mode="fill", wrap_negative_indices=False)
        return rows.astype(self.weight.dtype)

    @as_layer
    def attend(self, x: ArrayLike) -> jax.Array:
        """Computes `x @ weight.T`, which is an output layer tied to the embedding.

        Args:
            x: `(..., features)`.

        Returns:
            A logit for each id, `(..., count)`.

        Raises:
            ShapeError: The last axis of `x` is not `features`.
        """
        x = floating(x, self.weight.dtype)
        check_channels(x.shape, self.features)
        return dense(x, self.weight.astype(x.dtype), transposed=True)
