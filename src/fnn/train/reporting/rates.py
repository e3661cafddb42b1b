"""The learning rate in the history, and the plateaus that follow the history."""

import numpy as np

from fnn.core.paths import Tree, join
from fnn.optim import plateaus
from fnn.optim.grouping import outer_groups, outside_groups
from fnn.optim.rates import get_learning_rate
from fnn.train.reporting.run import Run


def rate_columns(state: Tree) -> dict[str, float]:
    """The rates of the latest update, with any plateau's factor in them, and that factor."""
    columns = _columns(outside_groups(state))
    for group, inner in outer_groups(state).items():
        for name, value in rate_columns(inner).items():
            kind, _, below = name.partition("/")
            factor = columns.get("plateau_scale", 1) if kind == "learning_rate" else 1
            columns[join(kind, group, below)] = value * factor
    return columns


def _columns(state: Tree) -> dict[str, float]:
    found = {"learning_rate": get_learning_rate(state), "plateau_scale": plateaus.scale(state)}
    known = {name: float(x) for name, x in found.items() if x is not None and not np.ndim(x)}
    if len(known) == 2:
        known["learning_rate"] *= known["plateau_scale"]
    return known


class Observer:
    """The callback that hands each row to the `fnn.optim.on_validation`s of the state."""

    def before_steps(self, run: Run) -> None:
        for metric in plateaus.observed_metrics(run.state):
            run.require(metric, "follow")

    def __call__(self, run: Run) -> None:
        run.state = plateaus.observe(run.state, {**run.metrics})
