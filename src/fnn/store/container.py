"""The one file format: safetensors, with a checksummed metadata entry named `fnn`."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from fnn.core.errors import FileError
from fnn.core.keys import unwrap_key
from fnn.core.paths import Tree, flatten
from fnn.files import PathLike, local, replacing, sweep
from fnn.parallel.devices import is_scattered, put, to_local
from fnn.parallel.group import Group
from fnn.store import headers, shards, structure

FOREIGN = "foreign"


class DamagedError(FileError):
    """The file can be read, but is not what was written."""


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a file holds. `kind` is "weights", "checkpoint", "shared", "foreign" or a program's."""

    kind: str
    info: dict[str, Any]
    tree: Tree = None


class Shared(NamedTuple):
    """The arrays at `paths` lie in another file, whose info has the hash `digest`."""

    digest: str
    paths: list[str]

    def file(self, directory: Path) -> Path:
        return directory / f"shared-{int(self.digest, 16):032x}.safetensors"


# From a file's tensors and their summaries to those that it leaves to another.
Sharing: TypeAlias = Callable[[dict[str, NDArray[Any]], dict[str, list[Any]]], Shared | None]


def write(path: PathLike, contents: Contents, sharing: Sharing | None = None) -> None:
    """In a cluster, every process calls this, and the first one writes the file."""
    path = local(path)
    leaves, group = flatten(contents.tree), Group.of(contents.tree)
    structure.check(leaves)
    apart = [p for p, x in leaves.items() if contents.kind == "checkpoint" and is_scattered(x)]
    parts = {name: unwrap_key(leaves.pop(name)) for name in apart}
    more = {"shards": shards.write(path, parts, group)} if parts else {}
    leaves = {name: to_local(leaf) for name, leaf in leaves.items()}
    group.first(lambda: _write(path, contents, structure.tensors(leaves), more, sharing))


def _write(
    path: Path,
    contents: Contents,
    tensors: dict[str, NDArray[Any]],
    more: dict[str, Any],
    sharing: Sharing | None,
) -> None:
    summaries = {name: headers.summarize(array) for name, array in tensors.items()}
    if shared := sharing and sharing(tensors, summaries):
        more = more | {"shared": shared._asdict()}
        tensors = {name: tensors[name] for name in tensors.keys() - {*shared.paths}}
    entry = {
        "kind": contents.kind,
        "info": contents.info,
        "structure": structure.encode(contents.tree),
        "tensor_checksum": headers.digest({name: summaries[name] for name in tensors}),
        **more,
    }
    with replacing(path) as written:
        try:
            safetensors.numpy.save_file(tensors, written, headers.write(entry))
        except (safetensors.SafetensorError, UnicodeError, RecursionError) as error:
            raise OSError(str(error)) from error
        headers.check_size(written)
    sweep(path.parent, older_than=24 * 3600)


def read_header(path: PathLike) -> Contents:
    """The kind and the info of a file, checked, without reading its tensors."""
    with _opened(path) as file:
        entry = headers.read(file.metadata() or {})
    return Contents(entry["kind"], entry["info"]) if entry else Contents(FOREIGN, {})


def read_paths(path: PathLike) -> set[str]:
    """The paths of a file's arrays, without reading them."""
    with _opened(path) as file:
        entry = headers.read(file.metadata() or {}) or {}
        apart = (name for name, *_ in entry.get("shards", {}).get("arrays", ()))
        return {*file.keys(), *apart, *entry.get("shared", {}).get("paths", ())}


def read_summaries(path: PathLike) -> dict[str, list[Any]]:
    """Those of the tensors as they are now, which are read one at a time."""
    with _opened(path) as file:
        float8 = _Float8Reader(local(path))
        return {name: headers.summarize(_tensor(file, name, float8)) for name in file.offset_keys()}


def read_shapes(path: PathLike) -> dict[str, tuple[int, ...]]:
    with _opened(path) as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}


def read_rows(path: PathLike, name: str, rows: slice | None) -> NDArray[Any]:
    """Some rows of one tensor, or all of it, unchecked."""
    with _opened(path, "mmap") as file:  # the other backend reads a whole tensor for any slice
        part = file.get_slice(name)
        if rows and part.get_dtype() not in structure.FLOAT8:
            array: NDArray[Any] = part[rows]
            return array
        return _tensor(file, name, _Float8Reader(local(path)))[rows or ...]


def shared_digest(path: PathLike) -> str | None:
    """That of the file with which this one shares arrays, if there is one."""
    with _opened(path) as file:
        entry = headers.read(file.metadata() or {}) or {}
        return Shared(**entry["shared"]).digest if "shared" in entry else None


def read(path: PathLike, like: Tree = None) -> Contents:
    """All of a file, checked, and sharded as `like` is. A foreign file's tree is a flat dict."""
    models = {} if like is None else flatten(like)
    with _opened(path) as file:
        entry = headers.read(file.metadata() or {})
        summaries, arrays, float8 = {}, {}, _Float8Reader(local(path))
        for name in file.offset_keys():
            array = _tensor(file, name, float8)
            summaries[name] = headers.summarize(array) if entry else None
            arrays[name] = _placed(array, models.get(name))
        if not entry:
            return Contents(FOREIGN, {}, arrays)
        if headers.digest(summaries) != entry["tensor_checksum"]:
            raise ValueError("its tensors do not match their checksum")
        if "shards" in entry:
            arrays |= shards.read(local(path), entry["shards"], models)
        if "shared" in entry:
            arrays |= _read_shared(local(path), Shared(**entry["shared"]), models)
        tree = structure.decode(entry["structure"], arrays.__getitem__)
        return Contents(entry["kind"], entry["info"], tree)


def _read_shared(path: Path, shared: Shared, models: dict[str, Any]) -> dict[str, Any]:
    if not (file := shared.file(path.resolve().parent)).is_file():
        raise ValueError(
            f"its unchanging arrays are in {file.name}, which is missing. Copy the whole folder"
        )
    if shared_digest(file) or headers.digest(read_header(file).info) != shared.digest:
        raise ValueError(f"{file.name} is not the file that it was saved with")
    try:
        arrays = read(file, models).tree
    except DamagedError as error:
        raise ValueError(str(error)) from error
    return {name: arrays[name] for name in shared.paths}


def _tensor(file: Any, name: str, float8: "_Float8Reader") -> NDArray[Any]:
    dtype = structure.FLOAT8.get(file.get_slice(name).get_dtype())
    array: NDArray[Any] = float8.read(name, dtype) if dtype else file.get_tensor(name)
    return array


class _Float8Reader:
    """safetensors has checked the header, but its NumPy reader knows no float8."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, name: str, dtype: str) -> NDArray[Any]:
        start, tensors = self._header
        first, last = tensors[name]["data_offsets"]
        data = np.fromfile(self._path, np.uint8, last - first, offset=start + first)
        return data.view(jnp.dtype(dtype)).reshape(tensors[name]["shape"])

    @functools.cached_property
    def _header(self) -> tuple[int, Any]:
        end = 8 + headers.size(self._path)
        with self._path.open("rb") as file:
            return end, json.loads(file.read(end)[8:])


def _placed(array: NDArray[Any], like: Any) -> Any:
    # 64-bit values stay in NumPy unless JAX has them on, since it would round them.
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    sharding = shards.fitting(like, array.shape)
    return jax.block_until_ready(put(array, sharding) if sharding else jax.device_put(array))


@contextlib.contextmanager
def _opened(path: PathLike, backend: Any = "pread") -> Iterator[Any]:
    if not (path := local(path)).is_file():
        problem = "is a folder, not a file" if path.is_dir() else "does not exist"
        raise FileError(f"{path} {problem}")
    try:
        headers.check_size(path)
        with safetensors.safe_open(path, framework="numpy", backend=backend) as file:
            yield file
    except (OSError, MemoryError) as error:
        raise FileError(f"could not read {path}: {str(error) or 'out of memory'}") from error
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged, or is no safetensors file: {error}") from error
