"""`iterate`: the loop over any pure step."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat, TypeVar

import numpy as np

from fnn.core.errors import ArgumentError
from fnn.core.paths import Tree, describe
from fnn.core.tally import Tally
from fnn.files import PathLike
from fnn.parallel.placement import Placement, check_placement, hold, split_batch
from fnn.store.checkpoints import Checkpoints
from fnn.train.feeding.streams import Guard
from fnn.train.loop.driver import Loop
from fnn.train.loop.plan import Job, Plan
from fnn.train.reporting.callbacks import Callback
from fnn.train.reporting.history import History
from fnn.train.step.state import TrainState
from fnn.train.step.totals import Entries, Totals, add_up

S = TypeVar("S")


def iterate(
    step: Callable[[S, Any], tuple[S, Entries]],
    state: S,
    data: Iterable[Any],
    *,
    epochs: int | None = None,
    max_steps: int | None = None,
    validate: Callable[[S], Mapping[str, SupportsFloat]] | None = None,
    validate_every: int | None = None,
    callbacks: Sequence[Callback] = (),
    checkpoints: Checkpoints | PathLike | None = None,
    checkpoint_every: int | None = None,
    progress: bool = True,
    placement: Placement | None = None,
    donate: bool = False,
) -> tuple[S, History]:
    """Run a training step of your own over data, with the callbacks and checkpoints of `fnn.fit`.

    Use it where one model, one loss and one optimizer are not enough, as for a GAN. The run is
    recorded in a history, which gets a *row* of metrics after each epoch, or every `validate_every`
    steps. Any exception that ends the run carries the last good state as `.state`, and the rows so
    far as `.history`.

    Args:
        step: A function `step(state, batch)` that returns `(state, metrics)`. It is compiled here,
            so it must be pure, with no effect besides its result. `metrics` is a dict whose entries
            are averaged as an objective's are, so a scalar counts by the size of its batch. An
            entry with "loss" in its name must stay finite.
        state: The state to start from, as any pytree (nested containers) of arrays and numbers. It
            stays usable unless `donate` is set. If it has an integer `step`, the steps are counted
            from there.
        data: Any iterable of batches. `fnn.data.Batches` is the fastest.
        epochs: The number of whole passes over `data`, counted from `state`. The default is one, or
            no limit if `max_steps` is given.
        max_steps: The most steps to take, counted from `state`. If an earlier call returned
            `state`, the steps go on with the batches that would have come next in that call.
        validate: A function `validate(state)` that returns a dict of numbers for each row, where
            their names get the prefix `val_`. It runs as plain Python, and may call `fnn.evaluate`.
        validate_every: Add a row at each multiple of this many steps, instead of after each epoch.
            It applies without `validate` too.
        callbacks: Functions that are called with an `fnn.Run` after each row. Wrap one in
            `fnn.Every` to have it called by steps instead.
        checkpoints: A folder or an `fnn.Checkpoints`. The run is saved there after each row, and
            when it stops or fails. If the folder has a checkpoint already, the run resumes from it,
            bit for bit.
        checkpoint_every: Save at each multiple of this many steps, instead of after each row. With
            `keep_best`, the run is saved after each row as well.
        progress: Show the rows, the speed and the time left.
        placement: The devices to run on, from `fnn.parallel`. Each batch is split over them.
        donate: Let each step reuse the memory of the state before it, so that one copy is held
            instead of two. `state`, and each `run.state` in a callback, then cannot be used after
            the next step, and a run that diverges falls back on its last checkpoint.

    Returns:
        `(state, history)`, the last state and the rows of metrics.

    Raises:
        Diverged: A loss, or a part of the state, became NaN or infinite.
        Interrupted: Ctrl-C or SIGTERM arrived.
        ArgumentError: An option is invalid, `step` or `validate` returns something else than
            described, `data` is empty or is a generator that would be needed twice, or the
            checkpoint was saved with other data settings.
        TreeError: The checkpoint to resume from does not fit `state`.
        FileError: The checkpoints cannot be read or written, or another process is saving there.

    >>> def step(mean, batch):
    ...     return mean + 0.5 * (batch.mean() - mean), {"loss": (batch - mean) ** 2}
    >>> data = fnn.data.Batches(np.full(8, 4.0), 4)
    >>> mean, history = fnn.iterate(step, 0.0, data, epochs=2, progress=False)
    >>> float(mean), history["loss"]
    (3.75, [10.0, 0.625])
    """
    check_placement(placement)
    if not callable(step) or not (validate is None or callable(validate)):
        raise ArgumentError(
            "step and validate must be functions: step(state, batch), validate(state)"
        )

    def counted(state: Tree, batch: Tree) -> tuple[Tree, Totals]:
        after, metrics = _checked(step(state, split_batch(placement, batch)))
        _warn_if_uncounted(state, after)
        return hold(placement, after), add_up(metrics, batch)

    validation = None if validate is None else _Validation(validate)
    job = Job(counted, validation, placement, donate, is_loss=lambda name: "loss" in name.lower())
    plan = Plan(data, epochs, max_steps, validate_every, callbacks)
    loop = Loop(job, plan, state, data, checkpoints, checkpoint_every)
    del state  # or its memory would be held until the end
    return loop.run(progress)


def _checked(result: Any) -> tuple[Tree, Entries]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (
        is_pair and isinstance(result[1], Mapping) and all(isinstance(k, str) for k in result[1])
    ):
        got = f"metrics of type {describe(result[1])}" if is_pair else describe(result)
        raise ArgumentError(
            f'a step returns (state, metrics), where metrics is a dict by name such as {{"loss": '
            f"loss}}, or {{}}; got {got}"
        )
    return result[0], result[1]


def _warn_if_uncounted(before: Tree, after: Tree) -> None:
    if isinstance(before, TrainState) and getattr(after, "step", None) is before.step:
        warnings.warn(
            "the step leaves state.step as it was, so every batch gets the same random numbers, "
            "and a later call counts from the same step. Update with fnn.apply_gradients, or "
            "return state.replace(step=state.step + 1).",
            stacklevel=1,
        )


def _cell(name: str, value: Any) -> Any:
    """A table, such as a confusion matrix, comes from `evaluate` in NumPy."""
    if isinstance(value, Tally | np.ndarray) and name != "loss":
        return np.asarray(value, float).tolist()
    if not isinstance(value, SupportsFloat) or getattr(value, "shape", ()) != ():
        raise ArgumentError(f"validate must give one number for {name!r}; got {describe(value)}")
    return float(value)


class _Validation:
    """The user's function, of which nothing is known until it is called."""

    def __init__(self, validate: Callable[[Any], Mapping[str, SupportsFloat]]) -> None:
        self._validate = validate

    def __call__(self, state: Tree, guard: Guard) -> dict[str, float]:
        if not isinstance(measured := self._validate(state), Mapping):
            raise ArgumentError(
                f'validate returns a dict such as {{"loss": 0.5}}; got {type(measured).__name__}'
            )
        row = {f"val_{str(n).removeprefix('val_')}": _cell(n, x) for n, x in measured.items()}
        if len(row) < len(measured):
            raise ArgumentError(f"validate gives a name both with and without val_: {[*measured]}")
        return row

    def prepare(self, state: Tree) -> None:
        pass

    def names(self, state: Tree, wanted: str, sample: object) -> set[str] | None:
        return None if wanted.startswith("val_") else set()

    def refresh(self) -> bool:
        return False
