"""Progress: a line for each row, and between them a status that suits where it is shown."""

import collections
import datetime
import sys
import time
from typing import Any, Self

from fnn.train.reporting.history import format_row

_WIDTH = 20


class Log:
    """A file cannot be redrawn, so it gets a line of status now and then."""

    period = 30.0

    def show(self, status: str, share: float | None) -> None:
        self.say(status)

    def say(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        pass


class Terminal(Log):
    period = 0.1

    def __init__(self) -> None:
        from rich import console, live

        self._live = live.Live(
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._live.start()
        self.show("compiling", None)

    def show(self, status: str, share: float | None) -> None:
        from rich.text import Text

        if self._live.console.options.ascii_only:
            line = Text(_bar(share, "#.") + status, no_wrap=True, overflow="crop")
        else:
            line = Text(_bar(share) + status, no_wrap=True, overflow="ellipsis")
        self._live.update(line, refresh=True)

    def close(self) -> None:
        self._live.stop()


class Notebook(Log):
    period = 0.25

    def __init__(self, display: Any) -> None:
        self._handle = display({"text/plain": "compiling"}, raw=True, display_id=True)

    def show(self, status: str, share: float | None) -> None:
        self._handle.update({"text/plain": _bar(share) + status}, raw=True)

    def say(self, line: str) -> None:
        print(line, flush=True)  # a notebook paints standard error red

    def close(self) -> None:
        self._handle.update({"text/plain": ""}, raw=True)


class Progress:
    """Shows a run of `total` steps (None if that is unknown), or nothing unless `shown`."""

    def __init__(self, shown: bool, total: int | None) -> None:
        self._shown, self._total = shown, total
        self._place: Log | None = None
        # When so many steps were done. The first is after compiling, which so is not in the rate.
        self._marks: collections.deque[tuple[float, int]] = collections.deque(maxlen=300)
        self._drawn = self._said = time.monotonic()
        self._held: str | None = None

    def __enter__(self) -> Self:
        ipython = sys.modules.get("IPython")
        if self._shown and ipython and hasattr(ipython.get_ipython(), "kernel"):
            self._place = Notebook(ipython.display.display)
        elif self._shown:
            self._place = Terminal() if sys.stderr.isatty() else Log()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._place:
            self._place.close()
        if self._held:
            self.say(self._held)

    def show_steps(self, done: int, metrics: dict[str, float]) -> None:
        now = time.monotonic()
        self._marks.append((now, done))
        if self._place and now - self._drawn >= self._place.period:
            count = f"{done}/{self._total}" if self._total else f"{done} steps"
            share = done / self._total if self._total else None
            parts = count, self._pace(), format_row(metrics)
            self._place.show("  ".join(filter(None, parts)), share)
            self._drawn = now

    def show_row(self, number: int, row: dict[str, float]) -> None:
        """Print the first ten rows and the last, and between them at most one a second."""
        self._held = f"{format_row(row)}  {self._pace()}".rstrip() if self._place else None
        if self._held and (number <= 10 or time.monotonic() - self._said > 1):
            self.say(self._held)

    def say(self, line: str) -> None:
        if self._place:
            self._place.say(line)
        self._held, self._said = None, time.monotonic()

    def _pace(self) -> str:
        if len(self._marks) < 2:
            return ""
        (began, first), (now, done) = self._marks[0], self._marks[-1]
        rate = (done - first) / max(now - began, 1e-9)
        pace = f"{rate:,.0f} steps/s" if rate >= 10 else f"{rate:.2g} steps/s"
        if not self._total or done >= self._total:
            return pace
        return f"{pace}, {datetime.timedelta(seconds=round((self._total - done) / rate))} left"


def _bar(share: float | None, marks: str = "━·") -> str:
    if share is None:
        return ""
    return (marks[0] * round(min(share, 1) * _WIDTH)).ljust(_WIDTH, marks[1]) + " "
