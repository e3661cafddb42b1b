"""What `fnn eval` does: a model's scores, beside those of the best constant prediction."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn.cli import objectives, sources
from fnn.cli.actions.outputs import Predictor, probabilities
from fnn.cli.actions.overview import WIDTH, wrapped
from fnn.cli.folder import RunFolder
from fnn.core.errors import ArgumentError
from fnn.data.batches import Batches
from fnn.data.rows import Rows
from fnn.train.loop import evaluate
from fnn.train.reporting.history import format_row

_MAX_CLASSES = 1000  # in a confusion matrix


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """`scores` is what `--json` prints. There are no `outputs` if the model's are its own kind."""

    scores: dict[str, Any]
    targets: NDArray[Any]
    outputs: NDArray[Any] | None


def evaluation(
    folder: RunFolder, predictor: Predictor, test: Path | None, encoding: str | None
) -> Evaluation:
    config, preprocessing = folder.config(), predictor.preprocessing
    arrays, classes = _examples(folder, test, encoding)
    x, y, *folds = arrays
    y = np.asarray(y)
    if classes and (new := classes[preprocessing.outputs :]):
        warnings.warn(
            f"the model was not trained on {[*new[:20]]}, which count as wrong", stacklevel=1
        )
        if not (known := np.flatnonzero(y < preprocessing.outputs)).size:
            raise ArgumentError(f"{test} has none of the classes {[*classes[: -len(new)][:20]]}")
        arrays = Rows(x, known.astype(np.int32)), y[known]
    objective, state = (
        objectives.objective(config, preprocessing),
        (predictor.params, predictor.buffers),
    )
    batches = Batches(arrays, config.train.batch_size, on_device=config.data.on_device)
    row = evaluate(predictor.model, objective, state, batches)
    if config.train.objective and not _has_usual_outputs(predictor):
        return Evaluation(row, y, None)
    outputs = predictor(x, *folds)
    scores = _of_classes(outputs, y, classes) if classes else _of_quantities(outputs, y)
    # What the objective itself measures stands, unless it could not see every example.
    merged = row | scores if len(arrays[1]) < len(y) else row | scores | row
    return Evaluation(merged | {"examples": len(y)}, y, outputs)


def report(scores: dict[str, Any]) -> Iterator[str]:
    numbers = {k: v for k, v in scores.items() if isinstance(v, int | float)}
    yield format_row(numbers)
    if baseline := scores.get("baseline"):
        guess = repr(baseline["class"]) if "class" in baseline else "the mean"
        shown = {name: value for name, value in baseline.items() if name != "class"}
        yield from wrapped(f"baseline, always {guess}: {format_row(shown)}")
    if "confusion" in scores:
        yield from _matrix(scores["classes"], np.array(scores["confusion"]))


def _examples(
    folder: RunFolder, test: Path | None, encoding: str | None
) -> tuple[sources.Arrays, Sequence[str] | None]:
    preprocessing = folder.preprocessing()
    if test is not None:
        data, dropped = sources.load_test(
            folder.config(), folder.reader(), preprocessing, test, encoding
        )
        for note in dropped:
            warnings.warn(f"{test}: left out {note}", stacklevel=1)
        return data.arrays, data.classes
    if (held_out := folder.data().validation) is None:
        raise ArgumentError(
            f"{folder.path} has no held-out data, since data.validation is 0; give it test data"
        )
    return held_out, preprocessing.classes


def _has_usual_outputs(predictor: Predictor) -> bool:
    """A model with an objective of its own may return anything, or take no call at all."""
    try:
        outputs = predictor(predictor.preprocessing.example()[0])
    except (TypeError, ValueError):
        return False
    return bool(outputs.shape == (1, predictor.preprocessing.outputs))


def _of_classes(logits: NDArray[Any], y: NDArray[Any], classes: Sequence[str]) -> dict[str, Any]:
    def scores(guesses: NDArray[Any]) -> dict[str, float]:
        hits, true, said = (
            np.bincount(x, minlength=len(classes)) for x in (y[guesses == y], y, guesses)
        )
        occurs = true + said > 0
        f1 = np.mean(2 * hits[occurs] / (true + said)[occurs])
        return {"accuracy": float(hits.sum() / len(y)), "f1": float(f1)}

    guesses, commonest = logits.argmax(1), int(np.bincount(y).argmax())
    baseline = {"class": classes[commonest], **scores(np.full_like(y, commonest)), "auc": 0.5}
    found = {**scores(guesses), "auc": _auc(logits, y), "baseline": baseline}
    if (count := len(classes)) > _MAX_CLASSES:
        return found
    confusion = np.bincount(y * count + guesses, minlength=count**2).reshape(count, count)
    return found | {"classes": [*classes], "confusion": confusion.tolist()}


def _auc(logits: NDArray[Any], y: NDArray[Any]) -> float:
    """The mean over classes of the chance that an example of one outranks another example."""
    areas = []
    for label, shares in enumerate(probabilities(logits).T):
        own, others = shares[y == label], np.sort(shares[y != label])
        if own.size and others.size:
            below, not_above = (np.searchsorted(others, own, side) for side in ("left", "right"))
            areas.append((below + not_above).mean() / 2 / others.size)
    return float(np.mean(areas)) if areas else np.nan


def _of_quantities(outputs: NDArray[Any], y: NDArray[Any]) -> dict[str, Any]:
    def scores(errors: NDArray[Any]) -> dict[str, float]:
        squares, spread = np.square(errors).mean(0), y.var(0)
        r2 = np.mean(1 - squares / spread) if spread.all() else np.nan
        return {
            "rmse": float(np.sqrt(squares.mean())),
            "mae": float(abs(errors).mean()),
            "r2": float(r2),
        }

    y = y.astype(float)
    return scores(outputs - y) | {"baseline": scores(y - y.mean(0))}


def _matrix(classes: Sequence[str], confusion: NDArray[Any]) -> Iterator[str]:
    """Columns are numbered to fit. One that is too wide gives way to its worst cells."""
    names = [f"{i + 1:>2} {name[:24]}" for i, name in enumerate(classes)]
    left, cell = max(map(len, names)), len(str(max(confusion.max(), len(classes)))) + 1
    if left + cell * len(classes) <= WIDTH:
        yield "confusion: a row for each true class, and a column for each prediction"
        yield " " * left + "".join(f"{i + 1:{cell}}" for i in range(len(classes)))
        for name, counts in zip(names, confusion, strict=True):
            yield f"{name:{left}}" + "".join(f"{count:{cell}}" for count in counts)
        return
    yield "the commonest mistakes (--json has the whole confusion matrix):"
    mistakes = confusion * (1 - np.eye(len(classes), dtype=int))
    commonest = np.argsort(-mistakes, axis=None, kind="stable")
    for place in commonest[: min(10, np.count_nonzero(mistakes))]:
        true, said = divmod(int(place), len(classes))
        yield f"  {mistakes[true, said]:,} times {classes[said][:28]} for {classes[true][:28]}"
