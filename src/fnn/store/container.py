"""The one file format: safetensors, with a checksummed metadata entry named `fnn`."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
import xxhash
from numpy.typing import NDArray

from fnn.core.errors import FileError
from fnn.core.files import PathLike, replacing, sweep
from fnn.core.keys import unwrap_key
from fnn.core.paths import Tree, flatten
from fnn.parallel.devices import is_scattered, put, to_local
from fnn.parallel.group import Group
from fnn.store import shards, structure

VERSION = 1
FOREIGN = "foreign"


class DamagedError(FileError):
    """The file can be read, but is not what was written."""


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a file holds. `kind` is "weights", "checkpoint", a kind of program, or "foreign"."""

    kind: str
    info: dict[str, Any]
    tree: Tree = None


def write(path: PathLike, contents: Contents) -> None:
    """In a cluster, every process calls this, and the first one writes the file."""
    path = Path(path).expanduser()
    leaves, group = flatten(contents.tree), Group.of(contents.tree)
    apart = [p for p, x in leaves.items() if contents.kind == "checkpoint" and is_scattered(x)]
    parts = {name: unwrap_key(leaves.pop(name)) for name in apart}
    more = {"shards": shards.write(path, parts, group)} if parts else {}
    leaves = {name: to_local(leaf) for name, leaf in leaves.items()}
    group.first(lambda: _write(path, contents, structure.tensors(leaves), more))


def _write(
    path: Path, contents: Contents, tensors: dict[str, NDArray[Any]], more: dict[str, Any]
) -> None:
    entry = {
        "version": VERSION,
        "kind": contents.kind,
        "info": contents.info,
        "structure": structure.encode(contents.tree),
        "tensor_checksum": _digest({name: _summarize(array) for name, array in tensors.items()}),
        **more,
    }
    metadata = {"fnn": json.dumps({**entry, "checksum": _digest(entry)}, separators=(",", ":"))}
    with replacing(path) as written:
        try:
            safetensors.numpy.save_file(tensors, written, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
    sweep(path.parent, older_than=24 * 3600)


def read_header(path: PathLike) -> Contents:
    """The kind and the info of a file, checked, without reading its tensors."""
    with _opened(path) as file:
        entry = _entry(file.metadata() or {})
    return Contents(entry["kind"], entry["info"]) if entry else Contents(FOREIGN, {})


def read_paths(path: PathLike) -> set[str]:
    """The paths of a file's arrays, without reading them."""
    with _opened(path) as file:
        apart = (_entry(file.metadata() or {}) or {}).get("shards", {}).get("arrays", ())
        return {*file.keys(), *(name for name, *_ in apart)}


def read(path: PathLike, like: Tree = None) -> Contents:
    """All of a file, checked, and sharded as `like` is. A foreign file's tree is a flat dict."""
    models = {} if like is None else flatten(like)
    with _opened(path) as file:
        entry = _entry(file.metadata() or {})
        summaries, arrays = {}, {}
        for name in file.offset_keys():
            array = file.get_tensor(name)
            summaries[name] = _summarize(array) if entry else None
            arrays[name] = _placed(array, models.get(name))
        if not entry:
            return Contents(FOREIGN, {}, arrays)
        if _digest(summaries) != entry["tensor_checksum"]:
            raise ValueError("its tensors do not match their checksum")
        if "shards" in entry:
            arrays |= shards.read(Path(path).expanduser(), entry["shards"], models)
        tree = structure.decode(entry["structure"], arrays.__getitem__)
        return Contents(entry["kind"], entry["info"], tree)


def _placed(array: NDArray[Any], like: Any) -> Any:
    # 64-bit values stay in NumPy unless JAX has them on, since it would round them.
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    sharding = shards.fitting(like, array.shape)
    return jax.block_until_ready(put(array, sharding) if sharding else jax.device_put(array))


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    if not (path := Path(path).expanduser()).is_file():
        problem = "is a folder, not a file" if path.is_dir() else "does not exist"
        raise FileError(f"{path} {problem}")
    try:
        with safetensors.safe_open(path, framework="numpy", backend="pread") as file:
            yield file
    except OSError as error:
        raise FileError(f"could not read {path}: {error}") from error
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged, or is no safetensors file: {error}") from error


def _entry(metadata: Mapping[str, str]) -> dict[str, Any] | None:
    if "fnn" not in metadata:
        if any('"tensor_checksum"' in text for text in metadata.values()):
            raise ValueError("its fnn entry has lost its name")
        return None
    entry = dict(json.loads(metadata["fnn"]))
    if entry.pop("checksum", None) != _digest(entry):
        raise ValueError("its header does not match its checksum")
    if entry["version"] > VERSION:
        raise OSError(f"it has format version {entry['version']}; upgrade fnn")
    return entry


def _summarize(array: NDArray[Any]) -> list[Any]:
    data = array.reshape(-1).view(np.uint8).data
    return [array.dtype.name, list(array.shape), xxhash.xxh3_128_hexdigest(data)]


def _digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_128_hexdigest(text.encode())
