"""The IDX format, in which MNIST is distributed."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fnn.core.errors import FileError

MAX_BYTES = 2**30

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: Path) -> NDArray[Any]:
    """The array in an IDX file, which may be gzipped whatever its name."""
    try:
        with path.open("rb") as file:
            return _parse(gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise FileError(f"cannot read {path} as an IDX file: {error}") from error


def _parse(file: IO[bytes] | gzip.GzipFile) -> NDArray[Any]:
    zero, code, rank = struct.unpack(">HBB", file.read(4))
    if zero or code not in _DTYPES or not 1 <= rank <= 8:
        raise ValueError("it does not begin with an IDX header")
    shape, dtype = struct.unpack(f">{rank}I", file.read(4 * rank)), np.dtype(_DTYPES[code])
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_BYTES:
        raise ValueError(f"its header claims {size:,} bytes, and the limit is {MAX_BYTES:,}")
    data = bytearray()
    while chunk := file.read(min(2**24, size + 1 - len(data))):
        data += chunk
    if len(data) != size:
        raise ValueError(f"its length does not fit the shape {shape} in its header")
    array = np.frombuffer(data, dtype).reshape(shape)
    return array if dtype.isnative else array.byteswap(True).view(dtype.newbyteorder("="))
