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
    if path.suffix.lower() != ".onnx" or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(9)[8:] != b"{"


def load(path: PathLike) -> Any:
    """Open a program that was written by its `save` method.

    A program is code, so run one only if you trust its source. Loading it runs nothing. Its
    weights, signature and text open under any version of JAX, even one that cannot run it.

    Args:
        path: The program's file.

    Returns:
        The `FrozenProgram` or `TrainingProgram` that was saved, with its `metadata`.

    Raises:
        FileError: The file is absent or damaged, or holds something else. Open plain weights with
            `fnn.load`, and an ONNX model with `onnxruntime.InferenceSession`.

    >>> model = fnn.nn.Linear(3, 2)
    >>> program = fnn.export.inference(model, model.init(jax.random.key(0)), jnp.ones((1, 3)))
    >>> program.metadata["classes"] = ["cat", "dog"]
    >>> program.save(folder / "pets.safetensors")
    >>> fnn.export.load(folder / "pets.safetensors").metadata
    {'classes': ['cat', 'dog']}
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
