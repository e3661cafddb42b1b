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
from fnn.core.paths import Tree
from fnn.core.tally import Tally
from fnn.core.weighted import Weighted
from fnn.train.step.totals import Entries, Totals, add_up, batch_sizes

Objective: TypeAlias = Callable[[Any, Any], Entries]
Measure: TypeAlias = Callable[[Any, Any], ArrayLike | Weighted | Tally]


@dataclasses.dataclass(frozen=True)
class _Supervised:
    measures: tuple[tuple[str, Measure], ...]

    def __call__(self, model: Any, batch: Any) -> Entries:
        if not (isinstance(batch, tuple | list) and len(batch) == 2):
            raise ArgumentError(
                f"fnn.supervised needs batches of (inputs, targets); got {type(batch).__name__}"
            )
        outputs, targets = model(batch[0]), batch[1]
        one, other = getattr(outputs, "shape", ()), getattr(targets, "shape", ())
        # So that a loss from elsewhere cannot broadcast (N, 1) against (N,).
        if one and other and (one == (*other, 1) or other == (*one, 1)):
            outputs, targets = pair(outputs, targets)
        return {name: measure(outputs, targets) for name, measure in self.measures}


def supervised(loss: Measure, /, **metrics: Measure) -> Objective:
    """The objective for batches of `(inputs, targets)`. Each measure gets `(outputs, targets)`.

    >>> objective = fnn.supervised(fnn.losses.cross_entropy, accuracy=fnn.metrics.accuracy)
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
        got = f"the keys {[*entries]}" if isinstance(entries, Mapping) else type(entries).__name__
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
