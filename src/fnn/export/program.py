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
        """Describe the arrays that the program takes and returns.

        Returns:
            For each function, such as `"main"`, a dict of its `"inputs"` and its `"outputs"`. Each
            of those maps an array's path to its type and shape, such as `"float32[batch,13]"`.
        """
        return {
            name: {side: signature(function.info[side]) for side in ("inputs", "outputs")}
            for name, function in self._functions.items()
        }

    def text(self) -> str:
        """Show the program as StableHLO, the language that JAX hands to its compiler.

        Returns:
            The text of each function. It is only for reading, since large constants are left out.
        """
        return "\n".join(f"// {name}\n{f.text}" for name, f in self._functions.items())

    def save(self, path: PathLike) -> None:
        """Write the program as one safetensors file with a checksum, for `fnn.export.load`.

        The dict `metadata` is saved too. It may hold numbers, text, bytes, arrays and containers of
        them, which come back equal. The command `fnn export` puts `columns` and `classes` there.

        Args:
            path: The file to write. An existing one is replaced only once the new one is complete.

        Raises:
            ArgumentError: `metadata` is too large, or holds a value of another kind.
            FileError: The file cannot be written.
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
