"""Measuring a model on a dataset."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from fnn.core.context import Buffers, Context, Params
from fnn.core.dtypes import check_integers
from fnn.core.errors import ArgumentError
from fnn.core.module import Module, call
from fnn.core.paths import Tree
from fnn.parallel.devices import localized
from fnn.parallel.group import reporting_losses
from fnn.parallel.placement import Placement, check_placement, put_whole, split_batch
from fnn.train.feeding import loaders, stretches, tallies
from fnn.train.feeding.cursor import Cursor
from fnn.train.feeding.engine import Engine
from fnn.train.feeding.feed import Feed
from fnn.train.feeding.streams import Guard, as_arrays
from fnn.train.feeding.stretches import Sums
from fnn.train.step.objectives import Objective, measure
from fnn.train.step.state import TrainState
from fnn.train.step.totals import Totals


def evaluate(
    model: Module,
    objective: Objective,
    state: TrainState | tuple[Params, Buffers],
    data: Iterable[Any],
    *,
    placement: Placement | None = None,
) -> dict[str, Any]:
    """Measure a model's loss and metrics over a dataset, in evaluation mode.

    The means are exact even if the batches differ in size. A model that draws random numbers in
    evaluation mode, as a VAE does, gets the same sequence of keys each time.

    Args:
        model: The plain model, as it was constructed.
        objective: A function `objective(model, batch)` that returns a dict with a `"loss"` and any
            metrics. It gets the bound model, which can be called directly, as in `model(x)`.
            `fnn.supervised` makes one from a loss function.
        state: The TrainState that `fnn.fit` returned, or the pair `(params, buffers)`.
        data: Any iterable of batches, such as `fnn.data.Batches`.
        placement: The devices over which each batch is split, from `fnn.parallel`.

    Returns:
        The mean of each of the objective's entries, as a Python float under the same name. An entry
        that is an `fnn.metrics.Tally` gives its value over all of `data`, which is a float or a
        NumPy array.

    Raises:
        ArgumentError: `state` is neither of the two forms, `data` has no batches, or the objective
            returns no `"loss"`.
        TreeError: The parameters or buffers do not fit the model.

    >>> model = fnn.nn.Linear(1, 1)
    >>> data = fnn.data.Batches((jnp.zeros((3, 1)), jnp.array([1.0, 1.0, 2.0])), 2)
    >>> params = model.init(jax.random.key(0))
    >>> fnn.evaluate(model, fnn.supervised(fnn.losses.squared_error), (params, {}), data)
    {'loss': 2.0}
    """
    step = None
    if isinstance(state, TrainState):
        step, state = state.step, (state.params, state.buffers)
    elif not (isinstance(state, tuple) and len(state) == 2):
        raise ArgumentError(
            f"expected a TrainState or (params, buffers); got {type(state).__name__}"
        )
    with reporting_losses():
        weights = *put_weights(*state, placement), put_whole(placement, step)
        measured = Evaluator(model, objective, data, "data", placement)(weights)
    return {name: np.array(x) if isinstance(x, list) else x for name, x in measured.items()}


def put_weights(params: Params, buffers: Buffers, placement: Placement | None) -> tuple[Tree, Tree]:
    params, buffers = jax.tree.map(
        functools.partial(check_integers, "the state"), (params, buffers)
    )
    placement = check_placement(placement)
    return placement.put(params) if placement else jax.device_put(params), put_whole(
        placement, buffers
    )


class Evaluator:
    """Evaluates again and again, with the data put on the device once.

    Its `weights` are the parameters, the buffers, and the global step or None.
    """

    def __init__(
        self,
        model: Module,
        objective: Objective,
        data: Iterable[Any],
        name: str,
        placement: Placement | None,
        *,
        watching: bool = False,
    ) -> None:
        self._measure = functools.partial(_measure, model, objective, None)
        self._placement = placement
        engine = Engine(functools.partial(_measure, model, objective, placement), placement)
        self.feed = Feed(engine, data, name, watching=watching)

    def __call__(self, weights: Tree) -> dict[str, Any]:
        sums: Sums = {}
        tallied: tallies.Tallies = {}
        count, done = self._zero(), 0
        self.feed.start(Cursor())
        with contextlib.closing(self.feed):
            while stretch := self.feed.advance(weights, count):
                spoilt = np.flatnonzero(np.isnan(stretch.totals).any((1, 2)))
                for i in sorted({*spoilt, *tallies.steps_with_nan(stretch.tallies)})[:1]:
                    # Without jit, a label out of range raises and is named. Other NaNs are shown.
                    self._measure(*localized((weights, done + i, stretch.batch(i))))
                sums = stretches.add(sums, stretch.names, stretch.totals)
                tallied = tallies.add(tallied, stretch.tallies)
                count, done = stretch.carry, done + len(stretch)
        return stretches.means(sums) | tallies.values(tallied)

    def names(self, weights: Tree, batches: Iterable[Tree]) -> set[str]:
        """The entries that the objective gives for any of `batches`."""
        return self.feed.engine.names(weights, self._zero(), batches)

    def _zero(self) -> Any:
        return put_whole(self._placement, np.int32(0))


class Validator:
    """The validation of `fit`."""

    def __init__(self, evaluator: Evaluator, data: Iterable[Any]) -> None:
        self._evaluator, self._data = evaluator, data

    def __call__(self, state: TrainState, guard: Guard) -> dict[str, float]:
        self._evaluator.feed.guard = guard
        measured = self._evaluator((state.params, state.buffers, state.step))
        return {f"val_{name}": value for name, value in measured.items()}

    def prepare(self, state: TrainState) -> None:
        if loaders.length(self._data) == 0:
            raise ArgumentError("validation has no batches")
        self._names(state, itertools.islice(self._evaluator.feed.known_batches(), 2))

    def names(
        self, state: TrainState, wanted: str, sample: Callable[[], list[Tree]]
    ) -> set[str] | None:
        if wanted == "val_loss":
            return {wanted}
        if known := self._names(state, self._evaluator.feed.known_batches()):
            return known
        # Reading a loader may move it on, so that is left for a name that looks wrong.
        batches = sample()
        with contextlib.suppress(Exception):  # the objective need not take them in evaluation
            if wanted in (likely := self._names(state, batches)):
                return likely
        if isinstance(self._data, Iterator):
            return None
        return self._names(state, map(as_arrays, self._data))

    def refresh(self) -> bool:
        return self._evaluator.feed.engine.refresh()

    def _names(self, state: TrainState, batches: Iterable[Tree]) -> set[str]:
        found = self._evaluator.names((state.params, state.buffers, state.step), batches)
        return {f"val_{name}" for name in found}


def _measure(
    model: Module,
    objective: Objective,
    placement: Placement | None,
    weights: Tree,
    count: Any,
    batch: Tree,
) -> tuple[Any, Totals]:
    (params, buffers, step), key = weights, jax.random.fold_in(jax.random.key(0), count)
    ctx = Context(train=False, key=key, buffers=buffers, step=step)
    rows = split_batch(placement, batch)
    return count + 1, call(measure, model, params, ctx, objective, rows)[0]
