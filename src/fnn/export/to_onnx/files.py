"""ONNX models on disk, and in ONNX Runtime."""

import contextlib
import glob
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime

from fnn.core.errors import FileError
from fnn.files import PathLike, local, replacing, sync

# Protobuf ends at 2 GiB, and the nodes need some of that.
MAX_INLINE_BYTES = 2**31 - 2**26
_FATAL = 4  # what ONNX Runtime logs below this level, it raises too


def write(model: ir.Model, path: PathLike) -> None:
    """Large weights go to a file of a new name, so that the old model is whole to the last."""
    target = local(path).resolve()
    size = sum(w.const_value.nbytes for w in model.graph.initializers.values() if w.const_value)
    data = f"{target.name}.{uuid.uuid4().hex[:8]}.data" if size > MAX_INLINE_BYTES else None
    old = [*target.parent.glob(f"{glob.escape(target.name)}.{'[0-9a-f]' * 8}.data")]
    with replacing(path) as written:
        ir.save(model, written, format="protobuf", external_data=data, size_threshold_bytes=1024)
        if data:
            sync(written.with_name(data))
            written.with_name(data).replace(target.with_name(data))
    for file in old:
        file.unlink(missing_ok=True)


def read(path: Path) -> ir.Model:
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        raise FileError(f"{path} is no valid ONNX model: {error}") from None
    return ir.load(path, format="protobuf")


@contextlib.contextmanager
def on_disk(model: ir.Model) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fnn-", ignore_cleanup_errors=True) as folder:
        write(model, path := Path(folder, "model.onnx"))
        yield path


def start_session(model: ir.Model) -> Any:
    """The model in ONNX Runtime, once it has passed ONNX's checker."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    with on_disk(model) as path:
        onnx.checker.check_model(path, full_check=True)
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
