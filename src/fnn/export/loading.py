"""Opening a program."""

from pathlib import Path
from typing import Any

import numpy as np

from fnn.core.errors import FileError
from fnn.export.frozen import FrozenProgram
from fnn.export.function import Function
from fnn.export.program import metadata_of
from fnn.export.trainable import TrainingProgram
from fnn.files import PathLike, local
from fnn.store import container

KINDS = {kind._kind: kind for kind in (FrozenProgram, TrainingProgram)}


def is_onnx(path: Path) -> bool:
    """A program may have been saved under such a name. Its JSON begins after 8 bytes."""
    if path.suffix.lower() != ".onnx":
        return False
    with path.open("rb") as file:
        return file.read(9)[8:] != b"{"


def load(path: PathLike) -> Any:
    """The `FrozenProgram` or `TrainingProgram` in a file.

    A program is code: run one only if you trust its source. Loading runs nothing, and the weights,
    signature and text open under any version of JAX.
    """
    if is_onnx(local(path)):
        raise FileError(f"{path} is an ONNX model; open it with onnxruntime.InferenceSession")
    contents = container.read(path)
    if contents.kind not in KINDS:
        raise FileError(f"{path} is no program (its kind is {contents.kind!r}); use fnn.load")
    functions = {}
    for name, info in contents.info["functions"].items():
        code, text = (np.asarray(contents.tree[part][name]).tobytes() for part in ("code", "text"))
        functions[name] = Function(info, code, text.decode())
    program = KINDS[contents.kind](functions, contents.tree["weights"])
    program.metadata = metadata_of(contents.info)
    return program
