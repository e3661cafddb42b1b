"""Turning Ctrl-C and SIGTERM into a request to stop between two stretches of steps."""

import signal
import threading
from typing import Any, Self

from fnn.parallel.group import Group


class Signals:
    """While entered, the first signal is only noted. A second one interrupts at once.

    A signal to one process of a group stops all of them at the same `check`. There, SIGTERM may
    come many times, since a scheduler and a launcher may each pass it on.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self.agreed = not group.shared
        self.received: int | None = None
        self._previous: dict[int, Any] = {}

    def check(self) -> None:
        if received := [number for number in self._group.gather(self.received) if number]:
            self.received, self.agreed = received[0], True
            raise KeyboardInterrupt

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler set outside Python, which could not be put back.
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: object) -> None:
        if self.received and not (self._group.shared and number == signal.SIGTERM):
            raise KeyboardInterrupt
        self.received = number
