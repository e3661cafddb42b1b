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


class Sharer:
    """Finds or writes the file for the tensors that are still as they were `earlier`."""

    def __init__(self, directory: Path) -> None:
        self.earlier: Summaries = {}
        self._directory = directory
        self._sound: set[tuple[str, int]] = set()  # digests, and when their files were written

    def __call__(
        self, tensors: Mapping[str, NDArray[Any]], now: Summaries
    ) -> container.Shared | None:
        def size(paths: Any) -> int:
            return sum(tensors[path].nbytes for path in paths)

        least = max(_MIN_BYTES, _MIN_SHARE * size(tensors))
        unchanged = [path for path in tensors if self.earlier.get(path) == now[path]]
        found = [
            container.Shared(digest, [path for path in tensors if held.get(path) == now[path]])
            for digest, held in _files(self._directory).items()
        ]
        useful = (x for x in found if size(x.paths) >= least and self._is_sound(x))
        best = max(useful, key=lambda shared: size(shared.paths), default=None)
        if size({*unchanged}.difference(best.paths if best else ())) < least:
            return best
        held = {path: now[path] for path in unchanged}
        shared = container.Shared(headers.digest(held), unchanged)
        arrays = {path: tensors[path] for path in unchanged}
        container.write(shared.file(self._directory), container.Contents("shared", held, arrays))
        return shared

    def _is_sound(self, shared: container.Shared) -> bool:
        """A file is read once, or each new checkpoint would inherit its damage."""
        file = shared.file(self._directory)
        if (version := (shared.digest, file.stat().st_mtime_ns)) not in self._sound:
            with contextlib.suppress(FileError):
                if headers.digest(container.read_summaries(file)) == shared.digest:
                    self._sound.add(version)
        return version in self._sound


def sweep(directory: Path) -> None:
    """Delete the shared files that no checkpoint needs. One that cannot be read may need any."""
    if unused := {*_files(directory)}:
        try:
            for path in directory.glob("*.safetensors"):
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
