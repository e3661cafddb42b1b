"""Writes that either happen whole or leave the old file as it was."""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from fnn.core.errors import FileError

PathLike: TypeAlias = str | os.PathLike[str]

_SCRATCH = ".fnn-partial-"


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a path to write to. On success it is synced and takes the place of `path`."""
    target = Path(path).expanduser().resolve()
    # A whole folder, since safetensors makes temporary files of its own beside its output.
    scratch = scratch_beside(target)
    try:
        scratch.mkdir(parents=True)
        yield (written := scratch / target.name)
        written.chmod(scratch.stat().st_mode & 0o666)  # what the umask allows
        sync(written)
        written.replace(target)
        sync(target.parent)
    except OSError as error:
        raise FileError(f"could not write {path}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def scratch_beside(path: Path) -> Path:
    """A new name in the same folder, which `sweep` knows."""
    return path.with_name(_SCRATCH + uuid.uuid4().hex)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as written:
        written.write_text(text, encoding="utf-8")


def sweep(directory: Path, *, older_than: float = 0) -> None:
    """Remove what killed writers left behind, once it is `older_than` so many seconds."""
    for scratch in directory.glob(_SCRATCH + "[0-9a-f]" * 32):
        with contextlib.suppress(OSError):
            if not older_than or time.time() - scratch.stat().st_mtime > older_than:
                shutil.rmtree(scratch)


def sync(path: Path) -> None:
    if os.name != "posix" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
