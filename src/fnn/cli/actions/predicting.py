"""What `fnn predict` does."""

import csv
import dataclasses
import io
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn import data
from fnn.cli.actions.outputs import Predictor, probabilities
from fnn.cli.folder import RunFolder
from fnn.cli.preprocessing import Preprocessing
from fnn.core.errors import ArgumentError, FileError, ShapeError
from fnn.data import folders
from fnn.data.tables import coding, files
from fnn.data.tables.cells import key_of

Result = dict[str, Any]

_ARRAYS = ".npy", ".npz", ".idx", "ubyte", "ubyte.gz"
_IMAGES_AT_ONCE = 256
# A spreadsheet would take such a cell for a formula.
_FORMULA = re.compile(r"(?![+-]?[\d.]+$)\s*[=+\-@＝＋－＠]|[\t\r]")


@dataclasses.dataclass(frozen=True)
class Options:
    """`identifier` is a table's column to pass on. Unless it is `required`, it may be absent."""

    invert: bool
    encoding: str | None
    identifier: str | None
    required: bool


def results(
    predictor: Predictor, folder: RunFolder, paths: Sequence[Path], options: Options
) -> list[Result]:
    """For each example, where it came from and what the model says."""
    preprocessing, found = predictor.preprocessing, []
    if options.invert and preprocessing.brightness is None:
        raise ArgumentError("--invert is for images, and this run was not trained on images")
    if options.required and not preprocessing.columns:
        raise ArgumentError("--id names a column, and this run was not trained on a table")
    for origins, x in _inputs(
        folder, [f for p in paths for f in _files(p, preprocessing)], options
    ):
        for origin, output in zip(origins, predictor(x), strict=True):
            if not np.isfinite(output).all():
                raise ArgumentError(f"the output for {_place(origin)} is not finite; is its input?")
            found.append(origin | _result(output, preprocessing.classes))
    return found


def format_result(result: Result) -> str:
    place = _place(result) + (f" ({result['id']})" if "id" in result else "")
    if "class" in result:
        return f"{place}: {result['class']} ({result['probability']:.1%})"
    return f"{place}: {' '.join(f'{v:.7g}' for v in np.ravel(result['prediction']))}"


def as_csv(found: Sequence[Result], identifier: str | None) -> str:
    """A row for each result: its id, or else its file and row, and then the prediction."""
    has_ids = all("id" in result for result in found)
    keys = ["id"] * has_ids or [key for key in ("file", "row") if any(key in r for r in found)]
    header = [identifier] if has_ids else [*keys]
    if "class" in found[0]:
        header += ["prediction", *(f"probability of {name}" for name in found[0]["probabilities"])]
    else:
        count = np.size(found[0]["prediction"])
        header += [f"prediction {i + 1}" if count > 1 else "prediction" for i in range(count)]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(_as_text, header))
    for result in found:
        texts = [result.get(key, "") for key in (*keys, *["class"] * ("class" in result))]
        numbers = (
            result["probabilities"].values()
            if "class" in result
            else np.ravel(result["prediction"])
        )
        writer.writerow([*map(_as_text, texts), *(f"{number:.7g}" for number in numbers)])
    # Without the mark, Excel does not take the file for UTF-8.
    return "\ufeff" * (not text.getvalue().isascii()) + text.getvalue()


def _as_text(value: object) -> str:
    return f"'{value}" if _FORMULA.match(str(value)) else str(value)


def _place(result: Result) -> str:
    return ":".join(str(result[key]) for key in ("file", "row") if key in result)


def _files(path: Path, preprocessing: Preprocessing) -> list[Path]:
    """A folder stands for the files under it that are of the run's kind."""
    if not path.is_dir():
        return [path]
    kinds: Any = files.SUFFIXES if preprocessing.columns else _ARRAYS
    kinds = tuple(folders.SUFFIXES) if preprocessing.brightness is not None else kinds
    every = folders.files_under(path)
    if not (found := [file for file in every if file.name.lower().endswith(kinds)]):
        raise FileError(f"{path} holds no file that ends in {', '.join(sorted(kinds))}")
    if others := sorted({*every} - {*found}):
        warnings.warn(f"left out {len(others)} other files, such as {others[0]}", stacklevel=1)
    return found


def _inputs(
    folder: RunFolder, paths: Sequence[Path], options: Options
) -> Iterator[tuple[list[Result], NDArray[Any]]]:
    """Examples, with where each came from. Images that follow each other go together."""
    preprocessing, reader = folder.preprocessing(), folder.reader(options.invert)
    for is_array, group in itertools.groupby(paths, lambda p: p.name.lower().endswith(_ARRAYS)):
        alike = [*group]
        if is_array or not (preprocessing.columns or preprocessing.brightness is not None):
            yield from (_array(file, preprocessing, options) for file in alike)
        elif preprocessing.columns:
            yield from (_table(file, preprocessing, options) for file in alike)
        else:
            for start in range(0, len(alike), _IMAGES_AT_ONCE):
                part = alike[start : start + _IMAGES_AT_ONCE]
                images = folders.images_of(part, reader, stream=False)
                _warn_of_negatives(part, images, preprocessing.brightness or 0, options.invert)
                yield [{"file": str(file)} for file in part], images


def _table(
    file: Path, preprocessing: Preprocessing, options: Options
) -> tuple[list[Result], NDArray[Any]]:
    with files.opened(file, preprocessing.columns or (), options.encoding) as cells:
        x, _ = coding.known_codes(cells, preprocessing.table_encoder)
        origins = [{"file": str(file), "row": int(row)} for row in cells.rows(cells.records)]
        name = options.identifier
        if name and (options.required or key_of(name) in map(key_of, cells.header)):
            (ids,) = cells.arrays(f"SELECT coalesce(c{cells.find([name])[0]}, '') FROM cells")
            origins = [origin | {"id": text} for origin, text in zip(origins, ids, strict=True)]
    return origins, x


def _array(
    file: Path, preprocessing: Preprocessing, options: Options
) -> tuple[list[Result], NDArray[Any]]:
    x = data.read_array(file)
    if options.invert:
        raise ArgumentError(f"--invert is for image files, and {file} holds an array")
    if preprocessing.dtype == "int32" and x.dtype.kind == "f" and (x % 1 != 0).any():
        raise ArgumentError(f"this run was trained on whole numbers, and {file} has fractions")
    for candidate in (x, x[..., None], x[None], x[None, ..., None]):
        if candidate.shape[1:] == preprocessing.shape:
            return [{"file": str(file), "row": i + 1} for i in range(len(candidate))], candidate
    raise ShapeError(
        f"expected examples of shape {preprocessing.shape}; {file} has shape {x.shape}"
    )


def _warn_of_negatives(paths: Sequence[Path], images: Any, brightness: float, invert: bool) -> None:
    for file, image in zip(paths, images, strict=True):
        if abs(np.median(image) - brightness) > 200:
            advice = "leave out" if invert else "try"
            message = f"{file} looks like a negative of the data; {advice} --invert"
            warnings.warn(message, stacklevel=1)
            return


def _result(output: NDArray[Any], classes: Sequence[str] | None) -> Result:
    if not classes or output.shape != (len(classes),):
        return {"prediction": output.item() if output.size == 1 else output.tolist()}
    label, shares = int(output.argmax()), probabilities(output).tolist()
    return {
        "label": label,
        "class": classes[label],
        "probability": shares[label],
        "probabilities": dict(zip(classes, shares, strict=True)),
    }
