"""Values that count unequally towards a mean."""

import dataclasses

import jax
from jax.typing import ArrayLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weighted:
    """An entry of an objective that is averaged as `Σ values · weights / Σ weights`.

    `weights` has the shape of `values`, or of its leading axes. A value of weight zero is left out,
    even if it is NaN, and no gradient flows into the weights. `unweighted` is a number that is
    added to the upper sum as it is.

    >>> def objective(model, batch):
    ...     tokens, targets, is_real = batch
    ...     return {"loss": fnn.Weighted(fnn.losses.cross_entropy(model(tokens), targets), is_real)}
    """

    values: ArrayLike
    weights: ArrayLike
    unweighted: ArrayLike | None = dataclasses.field(default=None, kw_only=True)
