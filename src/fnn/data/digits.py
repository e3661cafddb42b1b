"""MNIST and Fashion-MNIST."""

import hashlib
import struct
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn.core.errors import FileError
from fnn.data.dataset import Split
from fnn.data.idx import read_idx
from fnn.files import PathLike, cache_folder, local, replacing

BUNDLED = Path(__file__).with_name("bundled")
_FILES = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")
# MD5 of each unpacked file, since copies in the wild are gzipped in different ways.
_CHECKSUMS = {
    "mnist": (
        "6bbc9ace898e44ae57da46a324031adb",
        "a25bea736e30d166cdddb491f175f624",
        "2646ac647ad5339dbf082846283269ea",
        "27ae3e4e09519cfbb04c329615203637",
    ),
    "fashion-mnist": (
        "f4a8712d7a061bf5bd6d2ca38dc4d50a",
        "9018921c3c673c538a1fc5bad174d6f9",
        "8181f5470baa50b63fa0f6fddb340f0a",
        "15d484375f8d13e6eb1aabb0c3f46965",
    ),
}
_MIRRORS = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    ),
    "fashion-mnist": ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",),
}


def mnist_sample() -> tuple[Split, Split]:
    """Load the first 5,000 training and 1,000 test digits of MNIST, which ship with fnn.

    MNIST is © Yann LeCun and Corinna Cortes, derived from NIST's data, under CC BY-SA 3.0.

    Returns:
        `(images, labels)` for training, and the same pair for testing. Images are uint8 from 0 to
        255, `(N, 28, 28, 1)`, and labels are int32 from 0 to 9, `(N,)`.

    >>> (images, labels), test = fnn.data.mnist_sample()
    >>> images.shape, images.dtype.name, labels[:3]
    ((5000, 28, 28, 1), 'uint8', array([5, 0, 4], dtype=int32))
    """
    return _splits([read_idx(_find(BUNDLED, file)) for file in _FILES], BUNDLED)


def mnist(path: PathLike | None = None) -> tuple[Split, Split]:
    """Load MNIST: 60,000 training and 10,000 test images of handwritten digits.

    For a part of it that needs no download, use `mnist_sample`. MNIST is © Yann LeCun and Corinna
    Cortes, derived from NIST's data, under CC BY-SA 3.0.

    Args:
        path: A folder that holds the four IDX files, gzipped or not. It warns if they are not the
            published ones. Without a path, the files are downloaded once, checked, and kept in the
            user's cache folder, or in `$FNN_CACHE` if that is set.

    Returns:
        `(images, labels)` for training, and the same pair for testing. Images are uint8 from 0 to
        255, `(N, 28, 28, 1)`, and labels are int32 from 0 to 9, `(N,)`.

    Raises:
        FileError: A file in `path` is absent or damaged, or the download fails.

    >>> (images, labels), test = fnn.data.mnist()  # doctest: +SKIP
    >>> images.shape  # doctest: +SKIP
    (60000, 28, 28, 1)
    """
    return _load("mnist", path)


def fashion_mnist(path: PathLike | None = None) -> tuple[Split, Split]:
    """Load Fashion-MNIST: 60,000 training and 10,000 test images of ten kinds of clothing.

    It is © 2017 Zalando SE, under the MIT licence.

    Args:
        path: A folder that holds the four IDX files, gzipped or not. It warns if they are not the
            published ones. Without a path, the files are downloaded once, checked, and kept in the
            user's cache folder, or in `$FNN_CACHE` if that is set.

    Returns:
        `(images, labels)` for training, and the same pair for testing. Images are uint8 from 0 to
        255, `(N, 28, 28, 1)`, and labels are int32 from 0 to 9, `(N,)`.

    Raises:
        FileError: A file in `path` is absent or damaged, or the download fails.

    >>> (images, labels), test = fnn.data.fashion_mnist()  # doctest: +SKIP
    >>> images.shape  # doctest: +SKIP
    (60000, 28, 28, 1)
    """
    return _load("fashion-mnist", path)


def _load(name: str, path: PathLike | None) -> tuple[Split, Split]:
    files = list(zip(_FILES, _CHECKSUMS[name], strict=True))
    if path is None:
        return _splits([_fetch(name, file, checksum) for file, checksum in files], name)
    arrays = [read_idx(_find(local(path), file)) for file in _FILES]
    splits = _splits(arrays, path)
    if tuple(map(_checksum, arrays)) != _CHECKSUMS[name]:
        warnings.warn(f"the files in {path} are not the published {name}", stacklevel=3)
    return splits


def _find(folder: Path, file: str) -> Path:
    for spelling in (file, file.replace("-idx", ".idx")):
        for path in (folder / f"{spelling}-ubyte", folder / f"{spelling}-ubyte.gz"):
            if path.is_file():
                return path
    raise FileError(f"{folder} is not a folder that holds {file}-ubyte or {file}-ubyte.gz")


def _fetch(name: str, file: str, checksum: str) -> NDArray[Any]:
    import pooch

    def checked(path: Path) -> NDArray[Any]:
        if _checksum(array := read_idx(path)) != checksum:
            raise FileError("the file has the wrong checksum")
        return array

    def close_if_failed(response: Any, **_: object) -> None:  # which pooch leaves open
        if not response.ok:
            response.close()

    download = pooch.HTTPDownloader(timeout=30, hooks={"response": close_if_failed})
    cache = cache_folder()
    path = cache / name / f"{file}-ubyte.gz"
    try:
        return checked(path)
    except FileError:
        failures = []
    for url in (mirror + path.name for mirror in _MIRRORS[name]):
        print(f"downloading {url}", file=sys.stderr)
        try:
            with replacing(path) as written:
                with written.open("wb") as out:
                    download(url, out, None)
                return checked(written)
        except FileError as error:
            failures.append(f"\n  {url}: {error.__cause__ or error}")
    raise FileError(
        f"could not download {name}. Give the path of a folder with its files.{''.join(failures)}"
    )


def _checksum(array: NDArray[Any]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    digest.update(struct.pack(f">HBB{array.ndim}I", 0, 0x08, array.ndim, *array.shape))
    digest.update(array.data)
    return digest.hexdigest()


def _splits(arrays: Sequence[NDArray[Any]], source: PathLike) -> tuple[Split, Split]:
    def split(images: NDArray[Any], labels: NDArray[Any]) -> Split:
        if images.dtype != np.uint8 or labels.ndim != 1 or images.shape != (len(labels), 28, 28):
            raise FileError(
                f"{source} should hold a 28x28 image of bytes for each label; it has images "
                f"{images.dtype}{images.shape} and labels {labels.shape}"
            )
        return images[..., None], labels.astype(np.int32)

    return split(*arrays[:2]), split(*arrays[2:])
