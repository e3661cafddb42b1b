"""Reading arrays from NumPy and IDX files."""

import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn.core.errors import FileError
from fnn.core.paths import describe
from fnn.data import idx
from fnn.files import PathLike, local

MAX_UNPACKED_BYTES = 2**32

# What NumPy and zipfile raise for a damaged file.
_DAMAGE = (
    *(OSError, ValueError, EOFError, SyntaxError, TypeError, OverflowError, RuntimeError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def read_array(path: PathLike, name: str | None = None) -> NDArray[Any]:
    """Read an array of numbers from a NumPy file or an IDX file, which is MNIST's format.

    A `.npy` file is memory-mapped and read-only, so it may be larger than memory. Nothing is ever
    unpickled.

    Args:
        path: A `.npy` or `.npz` file. A file with any other suffix is read as IDX, gzipped or not.
        name: Which array of an `.npz` file to read. It can be left out if the file has only one.

    Returns:
        A NumPy array in the shape and the type that the file has.

    Raises:
        FileError: The file is absent or damaged, `name` picks no array, or the file holds a scalar
            or something other than real numbers or booleans. An array may unpack to at most 4 GiB
            from an `.npz` file, and 1 GiB from an IDX file.

    >>> np.savez(folder / "data.npz", x=np.zeros((5, 2)), y=np.arange(5))
    >>> fnn.data.read_array(folder / "data.npz", "y")
    array([0, 1, 2, 3, 4])
    """
    file = local(path)
    try:
        if (suffix := file.suffix.lower()) == ".npz":
            array = _unpack(file, name)
        elif name is not None:
            raise ValueError(f"only an .npz file has named arrays, such as {name!r}")
        elif suffix == ".npy":
            array = np.lib.format.open_memmap(file, "r")
        else:
            array = idx.read_idx(file)
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise ValueError(f"it holds {describe(array)}, not rows of numbers")
    except FileError:
        raise
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"cannot read {path}: {cause}") from error
    return array if array.dtype.isnative else np.array(array, array.dtype.newbyteorder("="))


def _unpack(path: Path, name: str | None) -> NDArray[Any]:
    with zipfile.ZipFile(path) as archive:
        members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
        if name is None and len(members) == 1:
            [name] = members
        if name not in members:
            raise ValueError(f"name one of its arrays, {[*members][:20]}; got {name!r}")
        with archive.open(members[name]) as member:
            if np.lib.format.read_magic(member)[0] == 1:
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(member)
            if (size := math.prod(shape) * dtype.itemsize) > MAX_UNPACKED_BYTES:
                raise ValueError(
                    f"{name} unpacks to {size:,} bytes, and the limit is {MAX_UNPACKED_BYTES:,}; "
                    "a .npy file has none"
                )
            if size > members[name].file_size:
                raise ValueError(f"{name} is shorter than the shape {shape} in its header")
            member.seek(0)
            array: NDArray[Any] = np.lib.format.read_array(member, allow_pickle=False)
            return array
