"""Measuring a model on a dataset."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from fnn.core.context import Buffers, Context, Params
from fnn.core.errors import ArgumentError
from fnn.core.module import Module, call
from fnn.core.paths import Tree
from fnn.parallel.devices import localized
from fnn.parallel.group import reporting_losses
from fnn.parallel.placement import Placement, check_placement, put_whole, split_batch
from fnn.train.engine import Engine, Sums
from fnn.train.feed import Feed
from fnn.train.objectives import Objective, Totals, measure
from fnn.train.state import TrainState


def evaluate(
    model: Module,
    objective: Objective,
    state: TrainState | tuple[Params, Buffers],
    data: Iterable[Any],
    *,
    placement: Placement | None = None,
) -> dict[str, float]:
    """The exact mean of each of the objective's entries over `data`, in evaluation mode.

    `state` is a TrainState or `(params, buffers)`. A model that draws random numbers in evaluation,
    as a VAE does, gets the same sequence of keys each time.

    >>> model = fnn.nn.Linear(1, 1)
    >>> data = fnn.data.Batches((jnp.zeros((3, 1)), jnp.array([1.0, 1.0, 2.0])), 2)
    >>> params = model.init(jax.random.key(0))
    >>> fnn.evaluate(model, fnn.supervised(fnn.losses.squared_error), (params, {}), data)
    {'loss': 2.0}
    """
    if isinstance(state, TrainState):
        state = state.params, state.buffers
    elif not (isinstance(state, tuple) and len(state) == 2):
        raise ArgumentError(
            f"expected a TrainState or (params, buffers); got {type(state).__name__}"
        )
    params, buffers = state
    with reporting_losses():
        if placement := check_placement(placement):
            params, buffers = placement.put(params), put_whole(placement, buffers)
        return Evaluator(model, objective, data, "data", placement)(params, buffers)


class Evaluator:
    """Evaluates again and again, with the data put on the device once."""

    def __init__(
        self,
        model: Module,
        objective: Objective,
        data: Iterable[Any],
        name: str,
        placement: Placement | None,
    ) -> None:
        self._measure = functools.partial(_measure, model, objective, None)
        self._feed = Feed(_engine(model, objective, placement), data, name)
        self._zero = put_whole(placement, np.int32(0))

    def __call__(self, params: Params, buffers: Buffers) -> dict[str, float]:
        sums, count, weights = Sums(), self._zero, (params, buffers)
        self._feed.start(0)
        while stretch := self._feed.advance(weights, count):
            for i in np.flatnonzero(np.isnan(stretch.totals).any((1, 2)))[:1]:
                # Without jit, a label out of range raises and is named. Another NaN is reported.
                self._measure(*localized((weights, count + i, stretch.batch(i))))
            sums, count = sums.plus(stretch), stretch.carry
        return sums.means()


@functools.lru_cache(maxsize=16)
def _engine(model: Module, objective: Objective, placement: Placement | None) -> Engine:
    return Engine(functools.partial(_measure, model, objective, placement), placement)


def _measure(
    model: Module,
    objective: Objective,
    placement: Placement | None,
    weights: Tree,
    count: Any,
    batch: Tree,
) -> tuple[Any, Totals]:
    ctx = Context(train=False, key=jax.random.fold_in(jax.random.key(0), count), buffers=weights[1])
    return count + 1, call(
        measure, model, weights[0], ctx, objective, split_batch(placement, batch)
    )[0]
