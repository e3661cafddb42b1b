"""Arrays in parts over several processes: an Orbax folder beside the file that describes it.

Orbax notices no damage, so the description has a hash of each of its files. It is driven below its
own barriers, at which the others would wait for a process whose disk is full.
"""

import asyncio
import concurrent.futures
import hashlib
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash
from jax.sharding import NamedSharding

from fnn import files
from fnn.core.errors import FileError
from fnn.core.keys import is_key
from fnn.parallel.devices import sharding_of
from fnn.parallel.group import Group

_MARK = ".fnn"


def folder_of(path: Path) -> Path:
    return path.with_suffix(".shards")


def write(path: Path, arrays: Mapping[str, jax.Array], group: Group) -> dict[str, Any]:
    """Write the folder that goes with the file `path`, and return its description."""
    from etils import epath
    from orbax import checkpoint as ocp

    # The default handler has the others wait for a folder that the first may fail to make.
    plain = jax.Array, ocp.type_handlers.ArrayHandler(array_metadata_store=None)
    registry = ocp.type_handlers.create_type_handler_registry(plain)
    handler, target = ocp.PyTreeCheckpointHandler(type_handler_registry=registry), folder_of(path)

    async def save() -> None:
        numbered = {str(i): array for i, array in enumerate(arrays.values())}
        arguments = ocp.args.PyTreeSave(numbered)
        for pending in await handler.async_save(epath.Path(scratch), args=arguments):
            pending.result()

    def begin() -> None:
        scratch.mkdir()
        (scratch / _MARK).touch()

    def write_own() -> None:
        if not scratch.is_dir():
            raise FileError(f"{path.parent} must be on a file system that all processes share")
        with concurrent.futures.ThreadPoolExecutor(1) as thread:  # a notebook has a loop running
            thread.submit(asyncio.run, save()).result()

    def merge() -> list[str]:
        handler.finalize(epath.Path(scratch))
        return sorted(p.relative_to(scratch).as_posix() for p in scratch.rglob("*") if p.is_file())

    def seal(names: list[str]) -> dict[str, str | None]:
        for name in names:
            for inner in (Path(name), *Path(name).parents):
                files.sync(scratch / inner)
        return {name: _hash(scratch / name) for name in names}

    scratch = target.with_name(group.first(lambda: files.scratch_beside(target).name))
    try:
        group.first(begin)
        group.each(write_own)
        names = group.first(merge)[group.index :: group.size]
        hashes = {k: v for part in group.each(lambda: seal(names)) for k, v in part.items()}
        group.first(lambda: str(scratch.rename(target)))
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        raise FileError(f"could not write {target}: {error}") from error
    finally:
        if group.index == 0:
            shutil.rmtree(scratch, ignore_errors=True)
    described = [[name, array.dtype.name, list(array.shape)] for name, array in arrays.items()]
    return {"arrays": described, "files": hashes}


def read(path: Path, description: Mapping[str, Any], like: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays by name: placed as in `like`, or else in NumPy. Raises ValueError on damage."""
    from etils import epath
    from orbax import checkpoint as ocp

    folder, hashes = folder_of(path), description["files"]
    group = Group.of([*like.values()])
    shapes = {name: shape for name, _, shape in description["arrays"]}
    own = sorted(hashes)[group.index :: group.size]
    for bad in group.each(lambda: [name for name in own if _hash(folder / name) != hashes[name]]):
        if bad:
            raise ValueError(f"{folder.name}/{bad[0]} is missing, or does not match its checksum")
    names = {str(i): name for i, name in enumerate(shapes)}
    wanted = {
        i: ocp.ArrayRestoreArgs(sharding=sharding)
        if (sharding := fitting(like.get(name), shapes[name]))
        else ocp.RestoreArgs(restore_type=np.ndarray)
        for i, name in names.items()
    }
    arguments = ocp.args.PyTreeRestore(restore_args=wanted)
    found = ocp.PyTreeCheckpointHandler().restore(epath.Path(folder), args=arguments)
    return {name: found[i] for i, name in names.items()}


def fitting(like: Any, shape: Sequence[int]) -> NamedSharding | None:
    """The sharding of `like`, if a stored array of `shape` can take it."""
    sharding = sharding_of(like)
    if sharding and is_key(like):
        like = jax.eval_shape(jax.random.key_data, like)
    return sharding if sharding and like.shape == tuple(shape) else None


def sweep(directory: Path) -> None:
    """Delete the folders that fnn wrote and whose file is gone."""
    for mark in [*directory.glob(f"*.shards/{_MARK}")]:
        if not mark.parent.with_suffix(".safetensors").exists():
            # Under a scratch name, what a kill leaves of it is swept too.
            shutil.rmtree(mark.parent.rename(files.scratch_beside(mark.parent)))


def _hash(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
