"""Progress on standard error: a bar in a terminal, and a line for an epoch."""

import sys
import time
from typing import Any, Self

from fnn.train.history import format_row
from fnn.train.run import Run


class Progress:
    """Shows a run of `total` steps (None if that is unknown), or nothing unless `shown`."""

    def __init__(self, shown: bool, total: int | None) -> None:
        self._shown, self._total = shown, total
        self._bar: Any = None
        self._quiet_until = 0.0
        self._held: str | None = None

    def __enter__(self) -> Self:
        if self._shown and sys.stderr.isatty():
            from rich import console, progress

            self._bar = progress.Progress(
                progress.BarColumn(bar_width=20),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
                progress.TextColumn("{task.description}", markup=False),
                console=console.Console(stderr=True),
                redirect_stdout=sys.stdout.isatty(),
                refresh_per_second=4,
                transient=True,
            )
            self._task = self._bar.add_task("compiling", total=self._total)
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()
        if self._held:
            self.say(self._held)

    def show_steps(self, run: Run) -> None:
        if self._bar:
            text = format_row({"epoch": len(run.history) + 1, **run.metrics})
            self._bar.update(self._task, completed=run.step - run._first_step, description=text)

    def show_epoch(self, row: dict[str, float]) -> None:
        """Print the first ten epochs and the last, and between them at most one a second."""
        self._held = format_row(row) if self._shown else None
        if self._held and (row["epoch"] <= 10 or time.monotonic() > self._quiet_until):
            self.say(self._held)

    def say(self, line: str) -> None:
        if self._shown:
            print(line, file=sys.stderr, flush=True)
        self._held, self._quiet_until = None, time.monotonic() + 1
