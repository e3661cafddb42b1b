"""Values that count unequally towards a mean."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.core.dtypes import widened
from fnn.core.errors import ArgumentError, ShapeError

# The weight of a value that adds to the upper sum alone. Unlike a term beside the weights, it can
# be mapped, masked and averaged by hand like any other.
NEGLIGIBLE = 2.0**-60


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weighted:
    """A loss or metric whose values count unequally, averaged as `Σ values · weights / Σ weights`.

    Return one from an objective to leave out padding or to weight examples. In the history and in
    `fnn.evaluate`, both sums run over all batches, so the mean is exact.

    `weighted + term` adds `term` to every value, so a scalar adds to the mean. `-`, `*` and `/`
    work in the same way. A term that is not a scalar must have the shape of `values`, or of its
    leading axes.

    Args:
        values: The losses or scores before any averaging, of shape `(batch, time)` for example.
        weights: How much each value counts, as numbers or a boolean mask. They have the shape of
            `values`, or of its leading axes. A value of weight zero is left out even if it is NaN,
            and no gradient flows into the weights.

    Raises:
        ShapeError: A term does not fit `values`, or the weights do not when the mean is taken.
        ArgumentError: Two `Weighted` are combined, which may have different weights. If their
            weights are the same, write `a + b.values`.

    >>> def objective(model, batch):
    ...     errors, is_real = batch
    ...     return {"loss": fnn.Weighted(errors, is_real)}
    >>> batch = jnp.array([1.0, 3.0, 100.0]), jnp.array([True, True, False])
    >>> fnn.evaluate(fnn.nn.Identity(), objective, ({}, {}), [batch])
    {'loss': 2.0}
    """

    values: ArrayLike
    weights: ArrayLike

    __array_ufunc__ = None  # NumPy then leaves `array + weighted` to this class

    def mean(self) -> jax.Array:
        """Take the weighted mean of this batch, for a loop of your own.

        Returns:
            A scalar of at least float32. It is 0 if all the weights are.

        Raises:
            ShapeError: `weights` does not fit `values`.

        >>> float(fnn.Weighted(jnp.array([1.0, 3.0, 100.0]), jnp.array([3, 1, 0])).mean())
        1.5
        """
        total, weight = weighted_sums(self, "a Weighted")
        return total / jnp.where(weight == 0, 1, weight)

    def __add__(self, term: ArrayLike) -> "Weighted":
        return Weighted(widened(self.values) + self._aligned(term), self.weights)

    def __sub__(self, term: ArrayLike) -> "Weighted":
        return self + -self._aligned(term)

    def __rsub__(self, term: ArrayLike) -> "Weighted":
        return -self + term

    def __neg__(self) -> "Weighted":
        return self * -1

    def __mul__(self, factor: ArrayLike) -> "Weighted":
        # A hidden NaN would reach the gradient of the factor.
        counted = self._aligned(self.weights) != 0
        values = jnp.where(counted, widened(self.values), 0)
        return Weighted(values * self._aligned(factor), self.weights)

    def __truediv__(self, divisor: ArrayLike) -> "Weighted":
        return self * (1 / self._aligned(divisor))

    __radd__, __rmul__ = __add__, __mul__

    def _aligned(self, term: ArrayLike) -> jax.Array:
        if isinstance(term, Weighted):
            raise ArgumentError(
                "two Weighted may have different weights, and so no common mean. If theirs are the "
                "same, write a + b.values."
            )
        term, shape = widened(term), jnp.shape(self.values)
        if term.shape != shape[: term.ndim]:
            raise ShapeError(
                f"a Weighted of shape {shape} combines with a scalar, or with the shape of its "
                f"leading axes; got {term.shape}. Sum or average the term first."
            )
        return jax.lax.broadcast_in_dim(term, shape, tuple(range(term.ndim)))


def weighted_sums(entry: Weighted, name: str) -> tuple[jax.Array, jax.Array]:
    """The two sums whose ratio is the mean."""
    values, weights = widened(entry.values), jax.lax.stop_gradient(widened(entry.weights))
    if weights.shape != values.shape[: weights.ndim]:
        raise ShapeError(
            f"the weights of {name} must have the shape {values.shape} of its values, or of "
            f"their leading axes; got {weights.shape}"
        )
    weights = jax.lax.broadcast_in_dim(weights, values.shape, tuple(range(weights.ndim)))
    total = (jnp.where(weights == 0, 0, values) * weights).sum()
    return total, jnp.where(weights == NEGLIGIBLE, 0, weights).sum()
