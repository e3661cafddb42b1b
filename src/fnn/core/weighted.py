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
    """An entry of an objective that is averaged as `Σ values · weights / Σ weights`.

    `weights` has the shape of `values`, or of its leading axes. A value of weight zero is left out,
    even if it is NaN, and no gradient flows into the weights.

    `weighted + term` adds `term` to every value, and so a scalar adds to the mean. `-`, `*` and `/`
    work alike. A term that is no scalar has the shape of `values`, or of its leading axes.

    >>> def objective(model, batch):
    ...     tokens, targets, is_real = batch
    ...     return {"loss": fnn.Weighted(fnn.losses.cross_entropy(model(tokens), targets), is_real)}
    """

    values: ArrayLike
    weights: ArrayLike

    __array_ufunc__ = None  # NumPy then leaves `array + weighted` to this class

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
