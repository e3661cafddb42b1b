"""The record of a training run."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

from fnn.core.errors import ArgumentError, import_extra

_BY_LAYER = "grad_norm/", "update_norm/", "param_norm/"


class History(Sequence[dict[str, float]]):
    """The metrics of a training run, as `fnn.fit` and `fnn.iterate` return them.

    It is a sequence of *rows*, one for each epoch, or one every `validate_every` steps. A row is a
    dict with the `epoch` (counted from 1), the `step`, the training metrics since the row before,
    and the validation metrics, whose names begin with `val_`. A run that ends between two rows
    gets a last row for its remaining steps.

    An integer index picks a row, and a slice gives a shorter History. A name picks a column, as a
    list of the values in the rows that have it.

    Args:
        rows: The dicts to hold, oldest first.

    Raises:
        KeyError: A column is asked for that none of the rows has.

    >>> history = fnn.History([{"epoch": 1, "loss": 0.5}, {"epoch": 2, "loss": 0.25}])
    >>> history[-1]["loss"], history["loss"]
    (0.25, [0.5, 0.25])
    """

    def __init__(self, rows: Iterable[dict[str, float]] = ()) -> None:
        self._rows = list(rows)

    @overload
    def __getitem__(self, index: int) -> dict[str, float]: ...
    @overload
    def __getitem__(self, index: slice) -> "History": ...
    @overload
    def __getitem__(self, index: str) -> list[float]: ...
    def __getitem__(self, index: int | slice | str) -> Any:
        if isinstance(index, str):
            column = [row[index] for row in self._rows if index in row]
            if self._rows and not column:
                raise KeyError(f"the history has no {index!r}, only {', '.join(columns(self))}")
            return column
        return History(self._rows[index]) if isinstance(index, slice) else self._rows[index]

    def plot(self, *names: str) -> Any:
        """Draw the learning curves, with a metric and its `val_` counterpart in the same panel.

        Args:
            *names: The metrics to draw, such as `"loss"`. By default, every metric that is a single
                number is drawn, except for a constant learning rate.

        Returns:
            A Matplotlib figure. A notebook shows it, and its `savefig(path)` writes it to a file.

        Raises:
            MissingExtraError: Matplotlib, from the `plot` extra, is not installed.
            ArgumentError: The history is empty, or a name is unknown or is that of a table, such as
                a confusion matrix.
        """
        import_extra("matplotlib", "plot", "plotting")
        from fnn.train.reporting.plotting import curves

        for name in names if self._rows else ():
            refuse_table(self._rows[-1].get(name), name, "plot")
        rows = [*map(scalars, self._rows)]
        return curves(rows, columns(History(rows)), names)

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._rows == list(other)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"History({format_row(self._rows[-1]) if self._rows else 'empty'})"


def append(history: History, *rows: dict[str, float]) -> None:
    history._rows.extend(rows)


def columns(history: History) -> list[str]:
    return [*{name: None for row in history for name in row}]


def scalars(row: Mapping[str, Any]) -> dict[str, float]:
    """`row` without its tables, such as a confusion matrix."""
    return {name: value for name, value in row.items() if not isinstance(value, list)}


def refuse_table(value: object, metric: str, purpose: str) -> None:
    if isinstance(value, list):
        raise ArgumentError(f"cannot {purpose} {metric!r}, which is a table and not one number")


def format_row(row: Mapping[str, float]) -> str:
    """Norms by layer would fill the screen, and are left out."""
    shown = ((k, v) for k, v in scalars(row).items() if not k.startswith(_BY_LAYER))
    return "  ".join(f"{k} {v}" if isinstance(v, int) else f"{k} {v:.4g}" for k, v in shown)
