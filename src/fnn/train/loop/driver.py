"""The loop that `fit` and `iterate` share."""

import contextlib
import math
import warnings
from collections.abc import Iterable
from typing import Any

from fnn.core.errors import ArgumentError
from fnn.core.paths import Tree
from fnn.files import PathLike
from fnn.optim import plateaus
from fnn.parallel.group import reporting_losses
from fnn.parallel.placement import group_of
from fnn.store.checkpoints import Checkpoints
from fnn.train.feeding import ownership
from fnn.train.feeding.engine import Engine
from fnn.train.feeding.feed import Feed
from fnn.train.loop.calls import Caller, Expectations
from fnn.train.loop.divergence import Watch
from fnn.train.loop.failures import rescue
from fnn.train.loop.plan import Job, Plan
from fnn.train.loop.rereading import Rereader
from fnn.train.loop.resumption import continuation, origins
from fnn.train.loop.resumption.current import Current
from fnn.train.loop.resumption.saving import Saver
from fnn.train.loop.signals import Signals
from fnn.train.loop.sprints import Sprinter
from fnn.train.reporting import history as histories
from fnn.train.reporting.history import History, refuse_table
from fnn.train.reporting.progress import Progress
from fnn.train.reporting.rates import Observer, rate_columns


class Loop:
    """One call of `fit` or `iterate`. It takes over `state`, which the caller should let go of."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        state: Tree,
        data: Iterable[Any],
        checkpoints: Checkpoints | PathLike | None,
        checkpoint_every: int | None,
    ) -> None:
        if checkpoint_every is not None and checkpoints is None:
            raise ArgumentError("checkpoint_every needs checkpoints=")
        self._job, self._plan, self._data = job, plan, data
        self._group = group_of(job.placement)
        self._signals = Signals(self._group)
        self._feed = Feed(
            Engine(lambda _, state, batch: job.step(state, batch), job.placement),
            data,
            "data",
            advancing=True,
            marking=checkpoints is not None,
            watching=bool(plan.callbacks),
            guard=self._signals.reading,
        )
        self._saver = None if checkpoints is None else Saver(checkpoints, checkpoint_every, data)
        refreshes = [
            self._feed.engine.refresh,
            *([job.validation.refresh] if job.validation else []),
        ]
        self._rereader = Rereader(refreshes, self._group)

        self._earlier = continuation.recall(ownership.check(state))
        position = continuation.begin(state, self._earlier, data, plan.ends_by_steps)
        self._current = Current(state, position, job.placement, job.donate)
        origins.begin(self._current, job, self._earlier, saved=self._saver is not None)
        if plateaus.observed_metrics(state):
            plan.add(Observer())
        self._expected = Expectations(job, plan, self._current, self._feed)
        self._watch = Watch(job, plan, self._current)
        self._sprinter = Sprinter(job, plan, self._current, self._feed, self._saver is not None)

    def run(self, progress: bool) -> tuple[Tree, History]:
        total, saver = self._plan.total_steps, self._saver
        shown = Progress(
            progress and self._group.index == 0, None if math.isinf(total) else int(total)
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._signals)
            stack.enter_context(reporting_losses())
            stack.callback(self._feed.close)
            if saver:
                stack.callback(saver.close)
            resumed = saver is not None and saver.resume(self._current, self._plan.has_work)
            try:
                with shown as self._progress:
                    self._prepare(resumed)
                    while self._has_work():
                        self._take_steps()
                        self._settle()
                    return self._finish()
            except BaseException as error:
                if (handed := rescue(error, self._current, saver, self._signals)) is error:
                    raise
                raise handed from (error if isinstance(error, Exception) else None)

    def _prepare(self, resumed: bool) -> None:
        """Finish what a stopped run left due, and raise for all that is known to fail later."""
        current, saver = self._current, self._saver
        self._feed.start(current.position.cursor, restoring=resumed)
        current.move(cursor=self._feed.marked(current.position.cursor))
        self._caller = Caller(self._plan, current, self._feed, self._expected, saver is not None)
        if saver and saver.required_metric:
            self._expected.require(saver.required_metric, "keep_best by")
        if self._caller.announce():
            self._rereader.touch()
        self._expected.begin()
        found = current.position
        if saver and resumed:
            saver.saved = found
            self._settle()
        if self._has_work():
            self._expected.rehearse(saved=saver is not None)
            if saver:
                saver.watch(current)
            if resumed:
                self._progress.say(f"resuming at step {current.position.step}")
            elif not self._earlier:
                origins.warn_of_other_tuning(current)
            if not resumed and self._plan.ends_by_steps:
                continuation.warn_if_restarting(current.position, self._earlier, self._data)
            if saver and self._job.donate and not resumed:  # for a NaN to fall back on
                saver.save(current.state, current.position)
        elif resumed and current.position is found:
            warnings.warn(
                f"the checkpoint at step {found.step} ends this run, whose epochs and max_steps "
                f"count from step {found.first_step}; nothing was trained",
                stacklevel=4,
            )
        self._signals.check()

    def _take_steps(self) -> None:
        """A stretch of steps, which ends no later than the next thing that is due."""
        current, step = self._current, self._current.position.step
        if not self._feed.has_read_ahead():  # or else a generator would lose that batch
            self._signals.check()
        self._rereader.before_use(step)
        periods = filter(None, [*self._plan.periods, self._saver.every if self._saver else None])
        limit = min([self._plan.steps_left(current.position), *(n - step % n for n in periods)])
        self._watch.look()
        self._caller.run.state = None  # a replay would otherwise hold three states
        if passes := self._sprinter.sprint(self._watch):
            self._show_steps()
            self._show_rows(passes)
        elif stretch := self._feed.advance((), current.spare_state(), limit):
            self._watch.admit(stretch)
            self._show_steps()
        else:
            self._end_pass()
        self._caller.update()

    def _settle(self) -> None:
        """Do all that is due at this step. What has been done is not done again."""
        current, every, saver = self._current, self._plan.row_every, self._saver
        if every and current.position.step % every == 0:
            self._add_row()
        self._call_back()
        last = self._plan.steps_left(current.position) <= 0
        if not current.position.cursor.ended and self._feed.is_drained(last):
            self._end_pass()
        if current.position.cursor.ended:
            if not every:
                self._add_row()
            self._next_pass()
            self._call_back()
        if saver and saver.is_due(current.position):
            if metric := saver.required_metric:
                self._expected.require(metric, "keep_best by")
                refuse_table(current.position.metrics.get(metric), metric, "keep_best by")
            saver.save(current.state, current.position)

    def _finish(self) -> tuple[Tree, History]:
        state, position = self._current.state, self._current.position
        # The row of unfinished work is not saved, since a later run may finish that work.
        tail = [self._row()] if position.has_unreported_steps else []
        if self._saver:
            self._saver.save(state, position, tail[0] if tail and self._plan.row_every else None)
        self._rereader.finish(position.step)
        self._signals.check()
        paused = position.replace(cursor=self._feed.paused(position.cursor))
        continuation.remember(state, paused, self._data)
        return state, History([*position.history, *tail])

    def _end_pass(self) -> None:
        ended = self._current.position.cursor.replace(ended=True)
        self._current.move(cursor=self._feed.marked(ended))

    def _next_pass(self) -> None:
        position = self._current.position
        self._feed.start(cursor := position.cursor.next_pass())
        if position.step == position.first_step:  # the call before had taken all of that pass
            position = position.replace(first_epoch=cursor.epoch, lead_in=False)
        self._current.position = position.replace(cursor=self._feed.marked(cursor))

    def _add_row(self) -> None:
        if (position := self._current.position).has_unreported_steps:
            row, due = self._row(), self._plan.due_after_row(position.due)
            histories.append(position.history, row)
            self._current.move(sums={}, tallies={}, nonfinite=0, due=due)
            self._show_rows(1)

    def _row(self) -> dict[str, float]:
        state, position = self._current.state, self._current.position
        epoch = position.epoch - (position.cursor.batch == 0)  # that of the last step
        row = {"epoch": epoch, "step": position.step, **position.metrics}
        if position.nonfinite:
            row["nonfinite_steps"] = position.nonfinite
        if self._job.validation:
            self._rereader.before_use(position.step)
            measured = self._job.validation(state, self._signals.reading)
            _warn_of_nan(measured)
            row |= measured
        return row | {name: rate for name, rate in rate_columns(state).items() if name not in row}

    def _show_steps(self) -> None:
        position = self._current.position
        shown = {"epoch": position.epoch, **position.metrics}
        self._progress.show_steps(position.step - position.first_step, shown)

    def _show_rows(self, count: int) -> None:
        history = self._current.position.history
        for index in range(len(history) - count, len(history)):
            self._progress.show_row(index + 1, history[index])

    def _call_back(self) -> None:
        if self._current.position.due:
            self._caller.call_due()
            self._rereader.touch()

    def _has_work(self) -> bool:
        return self._plan.has_work(self._current.position) and not self._caller.run.stopped


def _warn_of_nan(measured: dict[str, float]) -> None:
    if bad := [name for name, x in measured.items() if isinstance(x, float) and math.isnan(x)]:
        warnings.warn(
            f"validation gave NaN for {', '.join(bad)}. Training goes on, and such a row never "
            "counts as the best. Look for a NaN in the validation data or in the model's outputs.",
            stacklevel=1,
        )
