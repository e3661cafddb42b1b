"""What both kinds of program share: named functions, weights, and one file."""

import contextlib
import json
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from fnn.core.paths import Tree
from fnn.export.function import Function, signature
from fnn.files import PathLike, local
from fnn.store import container, values


class Program:
    _kind: ClassVar[str]
    weights: Tree
    metadata: dict[str, Any]

    def __init__(self, functions: Mapping[str, Function], weights: Tree) -> None:
        self._functions = dict(functions)
        self.weights = weights
        self.metadata = {}

    def signature(self) -> dict[str, dict[str, dict[str, str]]]:
        """For each function, the type of each of its `inputs` and `outputs`, by path."""
        return {
            name: {side: signature(function.info[side]) for side in ("inputs", "outputs")}
            for name, function in self._functions.items()
        }

    def text(self) -> str:
        """The program as StableHLO, for reading. Large constants are left out."""
        return "\n".join(f"// {name}\n{f.text}" for name, f in self._functions.items())

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically and with a checksum.

        The dict `metadata` goes with it: numbers, text, bytes, arrays and containers of them, which
        come back equal. `fnn export` puts `columns` and `classes` there.
        """
        if local(path).suffix.lower() == ".onnx":
            warnings.warn("a program is no ONNX model; for one, use fnn.export.onnx", stacklevel=2)
        functions = self._functions.items()
        tree = {
            "weights": self.weights,
            "code": {name: np.frombuffer(f.code, np.uint8) for name, f in functions},
            "text": {name: np.frombuffer(f.text.encode(), np.uint8) for name, f in functions},
        }
        info = {"functions": {name: f.info for name, f in functions}, **_stored(self.metadata)}
        container.write(path, container.Contents(self._kind, info, tree))


def _stored(metadata: Any) -> dict[str, Any]:
    """As plain JSON where that is exact, which any reader understands."""
    typed = values.dumps(metadata, "the metadata", classes=False)
    with contextlib.suppress(TypeError):
        if values.dumps(plain := json.loads(json.dumps(metadata)), "the metadata") == typed:
            return {"metadata": plain}
    return {"typed_metadata": typed}


def metadata_of(info: Mapping[str, Any]) -> Any:
    if "typed_metadata" in info:
        return values.loads(info["typed_metadata"])
    return info.get("metadata", {})
