"""Values that count unequally towards a mean."""

import dataclasses

import jax
from jax.typing import ArrayLike

# The weight of a value that adds to the upper sum alone. Unlike a term beside the weights, it can
# be mapped, masked and averaged by hand like any other.
NEGLIGIBLE = 2.0**-60


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weighted:
    """An entry of an objective that is averaged as `Σ values · weights / Σ weights`.

    `weights` has the shape of `values`, or of its leading axes. A value of weight zero is left out,
    even if it is NaN, and no gradient flows into the weights.

    >>> def objective(model, batch):
    ...     tokens, targets, is_real = batch
    ...     return {"loss": fnn.Weighted(fnn.losses.cross_entropy(model(tokens), targets), is_real)}
    """

    values: ArrayLike
    weights: ArrayLike
