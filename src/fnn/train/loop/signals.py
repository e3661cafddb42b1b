"""Turning Ctrl-C and SIGTERM into a request to stop between two stretches of steps."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

from fnn.parallel.group import Group

_STOPS = signal.SIGINT, signal.SIGTERM
# How long a loader may go on waiting after a signal, which may have killed its workers too. It is
# also how long a further SIGTERM counts as the same one, passed on by a scheduler or a launcher.
_GRACE = 3.0

_entered: list["Signals"] = []
_forking = threading.local()


class Signals:
    """While entered, the first signal is only noted. A second one interrupts at once.

    A signal to one process of a group stops all of them at the same `check`.
    """

    def __init__(self, group: Group) -> None:
        self.received: int | None = None
        self._group = group
        self._previous: dict[int, Any] = {}
        self._noted = 0.0
        self._reading = self._nudged = self._saving = False
        self._left = threading.Event()

    def check(self) -> None:
        if self.agree():
            raise self._group.agree(KeyboardInterrupt())

    def agree(self) -> int | None:
        """The signal that any process of the group has received.

        One that arrives during the exchange is not known to the others, and waits for the next.
        """
        if agreed := next(filter(None, self._group.gather(self.received)), None):
            self.received = agreed
        return agreed

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Around a wait for the user's loader, which may be interrupted and must not be begun."""
        if not self._group.shared:
            self.check()
        self._reading = True
        try:
            yield
        finally:
            self._reading = False

    def protect_save(self) -> None:
        """From here on, only a second Ctrl-C interrupts."""
        self._saving = True
        self._ignore_children()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            _keep_handlers_from_children()
            _entered.append(self)
            for number in _STOPS:
                # None is a handler set outside Python, which could not be put back.
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.restore_handlers()
        if self.received and kind is None:  # it came after the last check
            signal.raise_signal(self.received)

    def restore_handlers(self) -> None:
        self._left.set()
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self in _entered:
            _entered.remove(self)

    def _handle(self, number: int, frame: object) -> None:
        if self._nudged:
            self._nudged = False
            if self._reading:
                raise KeyboardInterrupt
        elif not self.received:
            self.received, self._noted = number, time.monotonic()
            self._ignore_children()
            if self._reading and not self._group.shared and hasattr(signal, "pthread_kill"):
                threading.Thread(target=self._nudge, args=(number,), daemon=True).start()
        elif number == signal.SIGINT or not (
            self._saving or self._group.shared or time.monotonic() - self._noted < _GRACE
        ):
            raise KeyboardInterrupt

    def _nudge(self, number: int) -> None:
        """Interrupt a loader that hangs, and then its clean-up if that hangs too."""
        while not self._left.wait(_GRACE) and self._reading:
            self._nudged = True
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _ignore_children(self) -> None:
        """PyTorch's handler raises wherever the program is when a worker dies: in a save, say."""
        number = getattr(signal, "SIGCHLD", None)
        if number and self in _entered and callable(signal.getsignal(number)):
            self._previous.setdefault(number, signal.signal(number, lambda *_: None))


@functools.cache
def _keep_handlers_from_children() -> None:
    """A forked worker must die of the SIGTERM that its pool sends, even just after the fork."""

    def before() -> None:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS if _entered else ())

    def in_parent() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    def in_child() -> None:
        for signals in _entered[::-1]:
            signals.restore_handlers()
        in_parent()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)
