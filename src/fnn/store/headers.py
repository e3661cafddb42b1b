"""The `fnn` entry of a file's metadata: JSON with a checksum, within a limit of size."""

import itertools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from fnn.core.errors import FileError

# Version 2 has `shared`. A file without that is written as version 1.
VERSION = 2
# Parsing a header takes up to thirty times its size in memory.
MAX_BYTES = 2**26
_LIFTED = "FNN_LARGE_HEADERS"
# The guesses at which of a file's objects had numbers for keys.
_MAX_GUESSES = 64


def write(fields: Mapping[str, Any]) -> dict[str, str]:
    """The metadata of a file. Its checksum is that of what a reader will see."""
    entry = json.loads(json.dumps({"version": 2 if "shared" in fields else 1, **fields}))
    return {"fnn": json.dumps({**entry, "checksum": digest(entry)}, separators=(",", ":"))}


def read(metadata: Mapping[str, str]) -> dict[str, Any] | None:
    """The entry, or None for a foreign file. Raises ValueError on damage."""
    if "fnn" not in metadata:
        if any('"tensor_checksum"' in text for text in metadata.values()):
            raise ValueError("its fnn entry has lost its name")
        return None
    entry = dict(json.loads(metadata["fnn"]))
    checksum = entry.pop("checksum", None)
    if checksum != digest(entry) and checksum not in _digests_with_numeric_keys(entry):
        raise ValueError("its header does not match its checksum")
    if entry["version"] > VERSION:
        raise OSError(f"it has format version {entry['version']}; upgrade fnn")
    return entry


def size(path: Path) -> int:
    """The bytes of a file's header, as its first eight say."""
    with path.open("rb") as file:
        return int.from_bytes(file.read(8), "little")


def check_size(path: Path) -> None:
    """A size beyond the file's own is damage, which safetensors reports."""
    if MAX_BYTES < (found := size(path)) <= path.stat().st_size and not os.environ.get(_LIFTED):
        raise FileError(
            f"its header takes {found >> 20} MiB, and the limit is {MAX_BYTES >> 20} MiB. If you "
            f"trust the file and have the memory, set {_LIFTED}=1."
        )


def digest(value: Any, sort: bool = True) -> str:
    text = json.dumps(value, sort_keys=sort, separators=(",", ":"))
    return xxhash.xxh3_128_hexdigest(text.encode())


def summarize(array: NDArray[Any]) -> list[Any]:
    data = array.reshape(-1).view(np.uint8).data
    return [array.dtype.name, list(array.shape), xxhash.xxh3_128_hexdigest(data)]


def _digests_with_numeric_keys(entry: dict[str, Any]) -> Iterator[str]:
    """Release 0.1.0 sorted keys that were numbers as numbers, before JSON made text of them."""
    doubtful = [id(node) for node in _objects(entry) if _by_number(node) != sorted(node)]
    guesses = itertools.product([True, False], repeat=len(doubtful))
    for guess in itertools.islice(guesses, _MAX_GUESSES):
        yield digest(_ordered(entry, {*itertools.compress(doubtful, guess)}), sort=False)


def _objects(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _objects(child)


def _by_number(node: dict[str, Any]) -> list[str]:
    try:
        return sorted(node, key=float)
    except ValueError:
        return sorted(node)


def _ordered(node: Any, numeric: set[int]) -> Any:
    if isinstance(node, list):
        return [_ordered(child, numeric) for child in node]
    if not isinstance(node, dict):
        return node
    keys = _by_number(node) if id(node) in numeric else sorted(node)
    return {key: _ordered(node[key], numeric) for key in keys}
