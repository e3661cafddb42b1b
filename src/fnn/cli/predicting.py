"""What `fnn predict` does."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from fnn import data
from fnn.cli.preprocessing import Preprocessing
from fnn.core.errors import ArgumentError, ShapeError
from fnn.data.tables import read_columns

Result = dict[str, Any]


def results(
    forward: Callable[[Any], Any], preprocessing: Preprocessing, files: Sequence[Path], invert: bool
) -> Iterator[Result]:
    """For each example, where it came from and what the model says. All files are read first."""
    if invert and preprocessing.brightness is None:
        raise ArgumentError("--invert is for images, and this run was not trained on images")
    for file, (x, rows) in [(file, _read(file, preprocessing, invert)) for file in files]:
        if preprocessing.dtype == "int32" and x.dtype.kind == "f" and (x % 1 != 0).any():
            raise ArgumentError(f"this run was trained on whole numbers, and {file} has fractions")
        batches = (np.asarray(batch, preprocessing.dtype) for batch in data.Batches(x, 256))
        outputs = (row for batch in batches for row in _rows(forward(batch)))
        for i, output in enumerate(outputs):
            origin: Result = {"file": str(file)} | ({} if rows is None else {"row": int(rows[i])})
            if not np.isfinite(output).all():
                raise ArgumentError(f"the output for {_place(origin)} is not finite; is its input?")
            yield origin | _result(output, preprocessing.classes)


def format_result(result: Result) -> str:
    if "class" in result:
        return f"{_place(result)}: {result['class']} ({result['probability']:.1%})"
    return f"{_place(result)}: {' '.join(f'{v:.7g}' for v in np.ravel(result['prediction']))}"


def _place(result: Result) -> str:
    return ":".join(str(result[key]) for key in ("file", "row") if key in result)


def _read(file: Path, preprocessing: Preprocessing, invert: bool) -> tuple[NDArray[Any], Any]:
    """The examples in a file and, if it is of a kind that holds many, the number of each."""
    shape, name = preprocessing.shape, file.name.lower()
    arrays = name.endswith((".npy", ".npz", ".idx", "ubyte", "ubyte.gz"))
    if preprocessing.columns and not arrays:
        return read_columns(file, preprocessing.columns)
    if preprocessing.brightness is not None and not arrays:
        image = data.read_image(file, (shape[0], shape[1], shape[2]), invert=invert)
        if abs(np.median(image) - preprocessing.brightness) > 200:
            advice = "leave out" if invert else "try"
            warnings.warn(
                f"{file} looks like a negative of the data; {advice} --invert", stacklevel=1
            )
        return image[None], None
    x = data.read_array(file)
    if invert:
        raise ArgumentError(f"--invert is for image files, and {file} holds an array")
    for candidate in (x, x[..., None], x[None], x[None, ..., None]):
        if candidate.shape[1:] == shape:
            return candidate, range(1, len(candidate) + 1)
    raise ShapeError(f"expected examples of shape {shape}; {file} has shape {x.shape}")


def _rows(outputs: Any) -> NDArray[Any]:
    if not isinstance(outputs, jax.Array):
        raise ArgumentError(f"predict needs a model that returns one array; got {type(outputs)}")
    return np.asarray(outputs, np.float64)


def _result(output: NDArray[Any], classes: Sequence[str] | None) -> Result:
    if not classes or output.shape != (len(classes),):
        return {"prediction": output.item() if output.size == 1 else output.tolist()}
    label = int(output.argmax())
    probability = 1 / np.exp(output - output[label]).sum()
    return {"label": label, "class": classes[label], "probability": float(probability)}
