"""What `fnn inspect` says about each thing that fnn writes."""

import collections
import json
from collections.abc import Iterator
from pathlib import Path

from fnn.cli import config
from fnn.cli.folder import RunFolder
from fnn.core.errors import FileError
from fnn.core.paths import Tree, describe, flatten
from fnn.export import loading, onnx_model
from fnn.files import local
from fnn.store import container
from fnn.store.checkpoints import Checkpoints
from fnn.train.reporting.history import format_row


def report(path: Path) -> Iterator[str]:
    if (path := local(path)).is_dir():
        yield from _folder(path)
    elif path.suffix == ".toml":
        values = config.flat(config.read(path).model_dump(exclude_none=True))
        yield from (f"{key} = {json.dumps(value)}" for key, value in values.items())
    elif path.suffix in (".json", ".jsonl", ".mlir"):
        try:
            yield from path.read_text(encoding="utf-8").splitlines()
        except UnicodeError:
            raise FileError(f"{path} is not UTF-8 text") from None
    elif loading.is_onnx(path):
        yield from _onnx(path)
    else:
        yield from _file(path)


def _folder(path: Path) -> Iterator[str]:
    run = RunFolder(path)
    if run.config_file.exists():
        yield f"{path}: run, {'finished' if run.weights_file.exists() else 'unfinished'}"
        yield from report(run.config_file)
        path = run.checkpoint_folder
    elif not Checkpoints(path).steps():
        raise FileError(f"{path} holds neither a run nor checkpoints")
    checkpoints = Checkpoints(path)
    whole = {checkpoint.step: checkpoint for checkpoint in checkpoints.listing()}
    yield f"{path}: {len(checkpoints.steps())} checkpoints"
    for step in checkpoints.steps():
        yield "  " + (
            f"{whole[step].path.name}  {format_row(whole[step].metrics)}".rstrip()
            if step in whole
            else f"step {step} is damaged"
        )


def _file(path: Path) -> Iterator[str]:
    if container.read_header(path).kind in loading.KINDS:
        program = loading.load(path)
        yield f"{path}: {program._kind}, checksum verified"
        yield from (f"{key}: {value}" for key, value in program.metadata.items())
        for name, sides in program.signature().items():
            for side, types in sides.items():
                yield f"{name} {side}:"
                yield from (f"  {key or '(result)'}  {kind}" for key, kind in types.items())
        return
    contents = container.read(path)
    checked = "unchecked" if contents.kind == container.FOREIGN else "checksum verified"
    yield f"{path}: {contents.kind}, {checked}"
    if contents.kind == "checkpoint":
        yield format_row({"step": contents.info["step"], **contents.info["metrics"]})
    yield from _tensors(contents.tree)


def _onnx(path: Path) -> Iterator[str]:
    model = onnx_model.read(path)
    yield f"{path}: ONNX model of opset {model.opset_imports.get('')}, passed ONNX's checker"
    yield from (f"{key}: {value}" for key, value in model.metadata_props.items())
    for side, types in onnx_model.signature_of(model.graph).items():
        yield f"{side}:"
        yield from (f"  {name}  {kind}" for name, kind in types.items())
    counts: collections.Counter[str] = collections.Counter()
    for weight in model.graph.initializers.values():
        counts[weight.dtype.numpy().name] += weight.const_value.size
    yield "values: " + ", ".join(f"{count:,} in {name}" for name, count in counts.most_common())


def _tensors(tree: Tree) -> Iterator[str]:
    leaves = flatten(tree)
    width = max(map(len, leaves), default=0)
    yield from (f"  {path:{min(width, 60)}}  {describe(leaf)}" for path, leaf in leaves.items())
    yield f"{sum(getattr(leaf, 'size', 1) for leaf in leaves.values()):,} values"
