"""What `fnn train` says of its data before it begins, and of its result."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fnn.cli.preprocessing import Preprocessing
from fnn.cli.schema import Config
from fnn.cli.sources import Source
from fnn.data.tables.encoder import Column
from fnn.data.tables.examples import Examples

WIDTH = 80
_MAX_NAMES = 200
_TITLES = {"number": "numbers", "category": "categories", "boolean": "booleans", "date": "dates"}


def before(config: Config, source: Source, steps: int) -> Iterator[str]:
    train, validation = source.train, source.held_out
    if source.table:
        yield from _columns(source.table)
    held = f"and {len(validation[0]) if validation else 0:,} held out"
    if source.folds is not None:
        held = f"each held out by one of {config.model.ensemble} networks"
    shape = "x".join(map(str, train.inputs.shape[1:]))
    yield from wrapped(f"{len(train.inputs):,} examples of size {shape}, {held}")
    subject = f" of {config.data.target!r}" if config.data.target else ""
    if classes := train.classes:
        task = f"classification{subject} into {len(classes)} classes ({_listed(classes, 10)})"
    else:
        task = f"regression{subject}, from {train.targets.min():.6g} to {train.targets.max():.6g}"
    if config.data.name in ("table", "arrays"):
        task += f"; to change that, --set data.task={'regression' if classes else 'classification'}"
    yield from wrapped(task)
    if (schedule := config.optimizer.schedule) and schedule.name == "cosine" and not schedule.end:
        end = round((schedule.warmup_steps or 0) + (schedule.decay_steps or 0))
        if end < steps:
            yield from wrapped(
                f"warning: the learning rate is 0 from step {end:,} of {steps:,} on, so the rest "
                "learns nothing. A resumed run keeps its schedule; for a longer one, train anew."
            )


def after(
    config: Config,
    source: Source,
    preprocessing: Preprocessing,
    row: Mapping[str, float],
    last: Mapping[str, float],
) -> Iterator[str]:
    """`row` is that of the weights in use."""
    if row["step"] != last["step"]:
        yield f"kept the weights of epoch {row['epoch']}, which had the lowest val_loss"
    if source.validation is None or config.train.objective:
        return
    if shortfall := _shortfall(np.asarray(source.validation[1]), preprocessing, row):
        yield from wrapped(f"warning: the model does not beat the trivial baseline: {shortfall}")


def wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _shortfall(y: Any, preprocessing: Preprocessing, row: Mapping[str, float]) -> str | None:
    """How the best constant prediction does as well as the model, if it does."""
    loss, classes = row["val_loss"], preprocessing.classes
    if not classes:
        constant = y.var(0, float).mean()
        found = f"its val_loss is {loss:.4g}, and always predicting the mean gives {constant:.4g}"
        return None if loss < constant else found
    counts = np.bincount(y, minlength=len(classes))
    if preprocessing.class_weights:  # which give up accuracy on purpose
        shares = (weighted := counts * preprocessing.class_weights)[counts > 0] / weighted.sum()
        constant = -shares @ np.log(shares)
        found = f"its val_loss is {loss:.4g}, and ignoring the inputs gives {constant:.4g}"
        return None if loss < constant else found
    if round(row["val_accuracy"] * len(y)) > counts.max():
        return None
    return (
        f"its val_accuracy is {row['val_accuracy']:.4g}, and always saying "
        f"{classes[counts.argmax()]!r} gives {counts.max() / len(y):.4g}. It may still rank well; "
        "see the AUC in fnn eval. For a rare class, try --set train.class_weights=balanced."
    )


def _columns(table: Examples) -> Iterator[str]:
    gaps = np.isnan(table.data.inputs).sum(0)
    for kind, title in _TITLES.items():
        pairs = zip(table.encoder.columns, gaps, strict=True)
        if names := [_described(*pair) for pair in pairs if pair[0].kind == kind]:
            yield from wrapped(f"{title}: {_listed(names, _MAX_NAMES)}")
    if names := [f"{name} ({why})" for name, why in table.left_out.items()]:
        advice = "To use one, name it in data.features or data.categories."
        yield from wrapped(f"left out: {_listed(names, _MAX_NAMES)}. {advice}")
    for note in table.dropped:
        yield from wrapped(f"dropped {note}")


def _described(column: Column, gaps: int) -> str:
    details = [f"{len(column.categories)} values"] * (column.kind == "category")
    details += [f"{gaps:,} missing"] * bool(gaps)
    return f"{column.name} ({', '.join(details)})" if details else column.name


def _listed(names: Sequence[str], most: int) -> str:
    more = f", and {len(names) - most:,} more" * (len(names) > most)
    return ", ".join(names[:most]) + more
