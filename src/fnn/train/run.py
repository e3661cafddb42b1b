"""Where a call of `fit` stands, and the exceptions that hand it back."""

from fnn.core.errors import Error
from fnn.train.engine import Stretch, Sums
from fnn.train.history import History
from fnn.train.loaders import Bookmark
from fnn.train.state import TrainState


class Run:
    """What a callback sees; the constructor is not public.

    Attributes:
        state: The current TrainState. A callback may assign another, for a new learning rate, say.
        history: The finished epochs.
        step: The global step, as a Python integer.
    """

    def __init__(self, state: TrainState) -> None:
        self.state = state
        self.history = History()
        self.step = self._first_step = int(state.step)
        self._position = 0
        self._bookmark: Bookmark = None
        self._sums = Sums()
        self._stopped = False

    @property
    def metrics(self) -> dict[str, float]:
        """The means over this epoch so far; at the end of an epoch, its row of the history."""
        return self._sums.means() if self._position or not self.history else self.history[-1]

    def stop(self) -> None:
        """Have `fit` save and return, once the callbacks that are due have run."""
        self._stopped = True

    def _advance(self, stretch: Stretch) -> None:
        # One call, so that a KeyboardInterrupt cannot fall between the state and its position.
        vars(self).update(
            state=stretch.carry,
            step=self.step + len(stretch),
            _position=self._position + len(stretch),
            _bookmark=stretch.bookmark,
            _sums=self._sums.plus(stretch),
        )

    def _end_epoch(self, row: dict[str, float], bookmark: Bookmark) -> None:
        self.history._rows.append(row)
        self._position, self._bookmark, self._sums = 0, bookmark, Sums()


class _HandsBack(BaseException):
    state: TrainState
    history: History

    def __init__(self, message: str, run: Run | None = None) -> None:
        super().__init__(message)
        if run:
            self.state, self.history = run.state, run.history


class Diverged(_HandsBack, Error, FloatingPointError):
    """A step of `fit` gave NaN or infinity. `state` is the last good one; `history` is so far."""


class Interrupted(_HandsBack, KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped `fit`. It carries `state`, `history` and the `signal` number."""

    signal: int
