"""The exceptions that end a run, and how any exception hands the run back."""

import signal
from typing import Any

from fnn.core.errors import Error
from fnn.train.feeding import ownership
from fnn.train.loop.resumption import continuation
from fnn.train.loop.resumption.current import Current
from fnn.train.loop.resumption.saving import Saver
from fnn.train.loop.signals import Signals
from fnn.train.reporting.history import History


class _HandsBack(BaseException):
    state: Any
    history: History


class Diverged(_HandsBack, Error, FloatingPointError):
    """Raised by `fnn.fit` and `fnn.iterate` when a step gives NaN or infinity.

    The message names the step and the likely cause. It is an `fnn.Error` and a
    `FloatingPointError`.

    Attributes:
        state: The last good state. With `donate=True`, it is that of the last checkpoint, or None
            if there is none.
        history: The rows up to that state.

    >>> def step(x, batch):
    ...     return x - 1, {"loss": jnp.log(x)}
    >>> try:
    ...     fnn.iterate(step, 2.0, [np.zeros(1)] * 4, progress=False)
    ... except fnn.Diverged as error:
    ...     print(error, error.state)
    training diverged at step 2: 'loss' is -inf 0.0
    """


class Interrupted(_HandsBack, KeyboardInterrupt):
    """Raised by `fnn.fit` and `fnn.iterate` when Ctrl-C or SIGTERM stops a run.

    A run with checkpoints is saved first. This is a `KeyboardInterrupt` and not an `fnn.Error`, so
    `except Exception` does not catch it.

    Attributes:
        state: The last good state, from which training can go on. It is None if `donate=True` has
            used it up and there is no checkpoint.
        history: The rows up to that state.
        signal: The number of the signal, such as `signal.SIGINT`.

    >>> def press_ctrl_c(run):
    ...     raise KeyboardInterrupt
    >>> step, data = lambda count, batch: (count + 1, {}), [np.zeros(1)] * 2
    >>> try:
    ...     fnn.iterate(step, 0, data, epochs=5, callbacks=[press_ctrl_c], progress=False)
    ... except fnn.Interrupted as error:
    ...     print(error.state, len(error.history))
    2 1
    """

    signal: int


def rescue(
    error: BaseException, current: Current, saver: Saver | None, signals: Signals
) -> BaseException:
    """Save the last good state, and return the exception to raise, which carries it."""
    signals.protect_save()
    together = current.group.has_agreed(error)  # or else the others could not join in a save
    number = signals.agree() if together else signals.received
    try:
        outcome = _secure(current, saver if together else None)
    except BaseException as failure:
        outcome = f"stopped at step {current.position.step}, and could not be saved: {failure}"
    state = None if ownership.is_used_up(current.state) else current.state
    continuation.remember(state, current.position)
    # The signal that stops a job stops the workers of its loader too, which the loader then raises.
    if isinstance(error, KeyboardInterrupt) or (number and not isinstance(error, Diverged)):
        number = number or getattr(error, "signal", signal.SIGINT)
        error = Interrupted(outcome)
        error.signal = number
    _hand_back(error, state, current.position.history, outcome)
    return error


def _secure(current: Current, saver: Saver | None) -> str:
    """Returns what became of the run."""
    if ownership.is_used_up(current.state):
        if not (saver and saver.checkpoints.steps()):
            return "lost its state to donation, and has no checkpoint to fall back on"
        saver.fall_back(current)
        return f"fell back on its checkpoint of step {current.position.step}"
    position = current.position
    # A run that has done nothing leaves the folder free for a corrected one.
    if saver is None or not (saver.saved or position.step > position.first_step):
        return f"stopped at step {position.step}"
    saver.save(current.state, position)
    return f"stopped at step {position.step} and saved in {saver.checkpoints.directory}"


def _hand_back(error: BaseException, state: Any, history: History, outcome: str) -> None:
    """The error keeps its type, and any attributes of its own."""
    prefix = "fnn_" if hasattr(error, "state") or hasattr(error, "history") else ""
    vars(error).update({f"{prefix}state": state, f"{prefix}history": history})
    if not isinstance(error, Interrupted):
        note = f"The run {outcome}. This error has its .{prefix}state and .{prefix}history."
        vars(error).setdefault("__notes__", []).append(note)
