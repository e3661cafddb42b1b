"""Progress: a line for each row, and between them a status that suits where it is shown."""

import collections
import datetime
import sys
import time
from collections.abc import Sequence
from typing import Any, Self

import jax

from fnn.train.reporting.history import format_row

_BAR, _LINE = 12, 80
# A first dispatch has few steps, so a rate over less time than this would be far too low.
_LEAST_SECONDS = 0.5
# What a row can do without, in that order, where it would not fit a line.
_SPARE = "learning_rate", "step"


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
        # The seconds and the steps between the last reports, apart from any that compiled.
        self._spans: collections.deque[tuple[float, int]] = collections.deque(maxlen=3000)
        self._mark: tuple[float, int] | None = None
        self._has_compiled = False
        self._drawn = self._said = time.monotonic()
        self._held: dict[str, float] | None = None

    def __enter__(self) -> Self:
        ipython = sys.modules.get("IPython")
        if self._shown and ipython and hasattr(ipython.get_ipython(), "kernel"):
            self._place = Notebook(ipython.display.display)
        elif self._shown:
            self._place = Terminal() if sys.stderr.isatty() else Log()
        if self._shown:
            jax.monitoring.register_event_duration_secs_listener(self._listen)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._place:
            jax.monitoring.unregister_event_duration_listener(self._listen)
            self._place.close()
        if self._held:
            self.say(self._row(self._held))

    def show_steps(self, done: int, metrics: dict[str, float]) -> None:
        now = time.monotonic()
        if self._mark and not self._has_compiled:
            self._spans.append((now - self._mark[0], done - self._mark[1]))
        self._mark, self._has_compiled = (now, done), False
        if self._place and now - self._drawn >= self._place.period:
            count = f"{done}/{self._total}" if self._total else f"{done} steps"
            share = done / self._total if self._total else None
            parts = [*filter(None, (count, self._pace(), *format_row(metrics).split("  ")))]
            self._place.show(_lines(parts, _LINE - _BAR - 1)[0], share)
            self._drawn = now

    def show_row(self, number: int, row: dict[str, float]) -> None:
        """Print the first ten rows and the last, and between them at most one a second."""
        self._held = row
        if self._place and (number <= 10 or time.monotonic() - self._said > 1):
            self.say(self._row(row))

    def say(self, line: str) -> None:
        if self._place:
            self._place.say(line)
        self._held, self._said = None, time.monotonic()

    def _listen(self, event: str, duration_secs: float, **details: object) -> None:
        self._has_compiled |= "/compile/" in event

    def _row(self, row: dict[str, float]) -> str:
        for name in _SPARE:
            if len(format_row(row)) > _LINE:
                row = {key: value for key, value in row.items() if key != name}
        parts = format_row(row).split("  ")
        lines, paced = _lines(parts, _LINE), _lines([*parts, self._pace()], _LINE)
        return "\n  ".join(paced if len(paced) == len(lines) else lines).rstrip()

    def _pace(self) -> str:
        seconds, steps = (sum(span[i] for span in self._spans) for i in (0, 1))
        if seconds < _LEAST_SECONDS or not steps or self._mark is None:
            return ""
        rate, done = steps / seconds, self._mark[1]
        pace = f"{rate:,.0f} steps/s" if rate >= 10 else f"{rate:.2g} steps/s"
        if not self._total or done >= self._total:
            return pace
        return f"{pace}, {datetime.timedelta(seconds=round((self._total - done) / rate))} left"


def _lines(parts: Sequence[str], width: int) -> list[str]:
    """Lines after the first leave room to be indented."""
    lines = [parts[0]]
    for part in parts[1:]:
        if len(lines[-1]) + 2 + len(part) <= width - 2 * (len(lines) > 1):
            lines[-1] += f"  {part}"
        else:
            lines.append(part)
    return lines


def _bar(share: float | None, marks: str = "━·") -> str:
    if share is None:
        return ""
    return (marks[0] * round(min(share, 1) * _BAR)).ljust(_BAR, marks[1]) + " "
