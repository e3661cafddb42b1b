"""Local paths, and writes that either happen whole or leave the old file as it was."""

import contextlib
import errno
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from fnn.core.errors import ArgumentError, FileError

PathLike: TypeAlias = str | os.PathLike[str]

_SCRATCH = ".fnn-partial-"
# pathlib has made one slash of the two by the time that a Path gets here.
_URL = re.compile(
    r"(\w+::)*([a-z][a-z0-9+.-]+://"
    r"|(gs|gcs|s3[an]?|r2|oss|az|abfss?|wasbs?|hdfs|dbfs|hf|wandb|https?|s?ftp|ssh|file):/)",
    re.IGNORECASE,
)


def local(path: PathLike) -> Path:
    """`path` with its `~` expanded. A URL raises."""
    if _URL.match(text := os.fspath(path)):
        raise ArgumentError(
            f"{text} is a URL, and fnn reads and writes local files only. Mount that storage, or "
            "copy to and from it. If this is a local path, give it from the root."
        )
    return Path(os.path.expanduser(text))  # noqa: PTH111  pathlib's raises for an unknown user


def cache_folder() -> Path:
    """Where downloads and compilations are kept."""
    import platformdirs

    return local(os.environ.get("FNN_CACHE") or platformdirs.user_cache_dir("fnn"))


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a path to write to. On success it is synced and takes the place of `path`."""
    target = local(path).resolve()
    # A whole folder, since safetensors makes temporary files of its own beside its output.
    scratch = scratch_beside(target)
    try:
        old = target.stat() if target.is_file() else None
        scratch.mkdir(0o700 if old else 0o777, parents=True)
        yield (written := scratch / target.name)
        sync(written)
        with contextlib.suppress(OSError):  # some file systems have no modes
            written.chmod(old.st_mode & 0o777 if old else scratch.stat().st_mode & 0o666)
            if old and old.st_gid != written.stat().st_gid:
                shutil.chown(written, group=old.st_gid)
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
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows and many network file systems cannot sync a folder.
        if not is_folder or error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise
