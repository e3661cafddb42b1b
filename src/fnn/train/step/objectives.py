"""Objectives: functions of a bound model and a batch, which give a loss and metrics."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.labels import pair
from fnn.core.errors import ArgumentError
from fnn.core.paths import Tree, describe
from fnn.core.tally import Tally
from fnn.core.weighted import Weighted
from fnn.metrics.regression import r2, rmse
from fnn.train.step.totals import Entries, Totals, add_up, batch_sizes

Objective: TypeAlias = Callable[[Any, Any], Entries]
Measure: TypeAlias = Callable[[Any, Any], ArrayLike | Weighted | Tally]


@dataclasses.dataclass(frozen=True)
class _Supervised:
    measures: tuple[tuple[str, Measure], ...]

    def __call__(self, model: Any, batch: Any) -> Entries:
        if not (isinstance(batch, tuple | list) and len(batch) == 2):
            raise ArgumentError(
                f"fnn.supervised needs batches of (inputs, targets); got {describe(batch)}"
            )
        outputs, targets = given = model(batch[0]), batch[1]
        one, other = getattr(outputs, "shape", ()), getattr(targets, "shape", ())
        # So that a loss from elsewhere cannot broadcast (N, 1) against (N,).
        if one and other and (one == (*other, 1) or other == (*one, 1)):
            outputs, targets = pair(outputs, targets)
        # To rmse and r2, the axis of size 1 says that there is a single output.
        return {
            name: measure(*given) if measure in (rmse, r2) else measure(outputs, targets)
            for name, measure in self.measures
        }


def supervised(loss: Measure, /, **metrics: Measure) -> Objective:
    """Make the objective for batches of `(inputs, targets)` from a loss and any metrics.

    The objective computes `outputs = model(inputs)`, and calls the loss and each metric with
    `(outputs, targets)`. If those two differ only by a last axis of size 1, as `(N, 1)` and `(N,)`
    do, they are first given the same shape, so that they cannot broadcast to `(N, N)`. For a model
    with several arguments, write the objective yourself.

    Args:
        loss: The function to minimize, such as `fnn.losses.cross_entropy`. It may return a value
            for each example, a scalar or an `fnn.Weighted`, and the training step takes the mean.
        **metrics: Further functions to report, each under the name of its keyword. These may also
            return an `fnn.metrics.Tally`.

    Returns:
        A function `objective(model, batch)` for `fnn.fit`, `fnn.evaluate` and `fnn.make_step`. It
        returns a dict with the `"loss"` and each metric.

    Raises:
        ArgumentError: A metric is named `loss`. The objective raises it for a batch that is not a
            tuple or list of two items.

    >>> objective = fnn.supervised(fnn.losses.cross_entropy, accuracy=fnn.metrics.accuracy)
    >>> batch = jnp.array([[2.0, 0.0], [2.0, 0.0]]), jnp.array([0, 1])
    >>> fnn.evaluate(fnn.nn.Identity(), objective, ({}, {}), [batch])["accuracy"]
    0.5
    """
    if "loss" in metrics:
        raise ArgumentError("a metric cannot be named 'loss'")
    return _Supervised((("loss", loss), *metrics.items()))


def measure(model: Any, objective: Objective, batch: Tree, summed: bool = False) -> Totals:
    """Run `objective` on a bound model, and total each of its entries."""
    if str(getattr(objective, "__module__", "")).startswith(("fnn.losses", "optax.losses")):
        raise ArgumentError("a loss is not an objective; pass fnn.supervised(loss)")
    entries, size = objective(model, batch), next(iter(batch_sizes(batch)), 1)
    if not isinstance(entries, Mapping) or "loss" not in entries:
        got = f"the keys {[*entries]}" if isinstance(entries, Mapping) else describe(entries)
        raise ArgumentError(f'an objective returns a dict such as {{"loss": losses}}; got {got}')
    if "learning_rate" in entries:
        raise ArgumentError("the history has its own 'learning_rate'; rename that entry")
    totals, loss = add_up(entries, batch), entries["loss"]
    if summed and not isinstance(loss, Weighted | Tally) and not jnp.ndim(loss):
        raise ArgumentError(
            "reduction='sum' needs the losses before any sum or mean, and this loss is one number"
        )
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(batch)]
    square = getattr(loss, "shape", None) == (size, size) and size != 1
    if square and {(size,), (size, 1)} & {*shapes} and all(s[1:2] != (size,) for s in shapes[1:]):
        warnings.warn(
            f"the loss has shape ({size}, {size}) for a batch of {size}: was (N, 1) broadcast "
            "against (N,)? If the shape is meant, average one axis yourself.",
            stacklevel=2,
        )
    return totals
