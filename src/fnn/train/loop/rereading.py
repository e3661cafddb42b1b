"""Noticing that a callback has changed a setting that the compiled step reads."""

import time
import warnings
from collections.abc import Callable

from fnn.parallel.group import Group

# Tracing again may take this many seconds, and this share of the run, until it finds a change.
_FREE_SECONDS, _SHARE = 0.5, 0.05


class Rereader:
    """Calls `refreshes`, which trace again, after callbacks have run.

    Where they run too often for that, it passes over some. A change is then found late, and a
    warning says so. Once there has been one change, it passes over none.
    """

    def __init__(self, refreshes: list[Callable[[], bool]], group: Group) -> None:
        self._refreshes, self._group = refreshes, group
        self._began, self._spent = time.monotonic(), 0.0
        self._touched = self._changing = False
        self._unchecked_since: int | None = None

    def touch(self) -> None:
        """Note that code of the user's has run."""
        self._touched = True

    def before_use(self, step: int) -> None:
        if not self._touched:
            return
        self._touched = False
        allowed = _FREE_SECONDS + _SHARE * (time.monotonic() - self._began)
        if any(self._group.gather(self._changing or self._spent < allowed)):
            self._check(step)
        elif self._unchecked_since is None:
            self._unchecked_since = step

    def finish(self, step: int) -> None:
        if self._unchecked_since is not None:
            self._check(step)

    def _check(self, step: int) -> None:
        began, since, self._unchecked_since = time.monotonic(), self._unchecked_since, None
        changed = sum(refresh() for refresh in self._refreshes) > 0
        self._spent += time.monotonic() - began
        self._changing |= changed
        if changed and since is not None:
            warnings.warn(
                f"between steps {since} and {step}, a callback changed a setting that the step "
                f"reads, and that took effect only at step {step}. Keep a value that changes "
                "during a run in the state, or in the batches.",
                stacklevel=1,
            )
