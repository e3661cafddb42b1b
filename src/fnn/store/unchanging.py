"""The arrays that a run does not change, in one file that its checkpoints share.

The file is named for its contents, so a run finds it again after a resume or a move.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

from fnn.core.errors import FileError
from fnn.core.paths import Tree, flatten
from fnn.parallel.devices import is_scattered
from fnn.store import container, headers, structure

# By path, what `headers.summarize` says of each array.
Summaries: TypeAlias = dict[str, list[Any]]

# A checkpoint that stands alone is worth more than a small saving.
_MIN_BYTES, _MIN_SHARE = 2**18, 0.25


def summaries(tree: Tree) -> Summaries:
    """Of the arrays that this process holds whole, one at a time."""
    whole = ((path, leaf) for path, leaf in flatten(tree).items() if not is_scattered(leaf))
    return {path: headers.summarize(structure.tensors({path: x})[path]) for path, x in whole}


def set_aside(
    directory: Path, earlier: Summaries, tensors: Mapping[str, NDArray[Any]], now: Summaries
) -> container.Shared | None:
    """Find or write the file for those `tensors` that are as they were `earlier`."""

    def size(paths: Any) -> int:
        return sum(tensors[path].nbytes for path in paths)

    least = max(_MIN_BYTES, _MIN_SHARE * size(tensors))
    unchanged = [path for path in tensors if earlier.get(path) == now[path]]
    found = [
        container.Shared(digest, [path for path in tensors if held.get(path) == now[path]])
        for digest, held in _files(directory).items()
    ]
    best = max(found, key=lambda shared: size(shared.paths), default=None)
    if size({*unchanged}.difference(best.paths if best else ())) < least:
        return best if best and size(best.paths) >= least else None
    held = {path: now[path] for path in unchanged}
    shared = container.Shared(headers.digest(held), unchanged)
    arrays = {path: tensors[path] for path in unchanged}
    container.write(shared.file(directory), container.Contents("shared", held, arrays))
    return shared


def sweep(directory: Path) -> None:
    """Delete the shared files that no checkpoint needs. One that cannot be read may need any."""
    if unused := {*_files(directory)}:
        try:
            for path in directory.glob("*-step-*.safetensors"):
                with contextlib.suppress(container.DamagedError):
                    unused.discard(container.shared_digest(path) or "")
        except FileError:
            return
    for digest in unused:
        container.Shared(digest, []).file(directory).unlink()


def _files(directory: Path) -> dict[str, Summaries]:
    found = {}
    for path in directory.glob("shared-*.safetensors"):
        with contextlib.suppress(FileError):
            header = container.read_header(path)
            if header.kind == "shared" and path.stem == f"shared-{headers.digest(header.info)}":
                found[headers.digest(header.info)] = header.info
    return found
