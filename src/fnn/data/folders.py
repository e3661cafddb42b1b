"""Folders of images, held in memory or decoded as they are needed."""

import concurrent.futures
import functools
import os
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fnn.core.errors import FileError
from fnn.data.dataset import Dataset, check_classes, relabelled
from fnn.data.images import FORMATS, check_shape, read_image
from fnn.data.rows import Rows
from fnn.files import PathLike, local

MAX_FOLDER_BYTES = 2**34
SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".pbm", ".pgm", ".ppm"),
}

_LITTER = ("__macosx", "thumbs.db", "desktop.ini")
_TRAINING, _VALIDATION = {"train", "training"}, {"val", "valid", "validation"}
_SPLITS = {*_TRAINING, *_VALIDATION, "test", "testing"}
_MAX_THREADS = 8  # each holds a whole photo


class Reader(NamedTuple):
    """`read` gives an image file's pixels in `shape`."""

    read: Callable[[Any], NDArray[np.uint8]]
    shape: tuple[int, ...]

    @classmethod
    def stretching(cls, shape: Any) -> "Reader":
        check_shape(shape)
        return cls(functools.partial(read_image, shape=shape), tuple(shape))


class _Files:
    """Indexing decodes the images, on threads."""

    dtype = np.dtype(np.uint8)

    def __init__(self, files: Sequence[Path], reader: Reader) -> None:
        self._files, self._read = [*map(str, files)], reader.read
        self.shape = len(files), *reader.shape

    def __getitem__(self, numbers: Any) -> NDArray[np.uint8]:
        different, places = np.unique(numbers, return_inverse=True)
        images = np.empty((len(different), *self.shape[1:]), np.uint8)

        def decode(place: int) -> None:
            images[place] = self._read(self._files[different[place]])

        threads = min(os.cpu_count() or 1, _MAX_THREADS)
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            for _ in pool.map(decode, range(len(different))):
                pass
        return (
            images
            if np.array_equal(different, numbers)
            else images[places.reshape(np.shape(numbers))]
        )


def read_image_folder(
    path: PathLike, shape: tuple[int, int, int], *, stream: bool = False
) -> Dataset:
    """Read a folder with a subfolder of images for each class, like torchvision's `ImageFolder`.

    Each image is read as by `read_image`. The classes are numbered in the sorted order of their
    names. Hidden files are left out. So is any other file whose suffix is not an image's, with a
    warning.

    Args:
        path: The folder that holds the classes' folders. Those may have subfolders of their own.
        shape: The `(height, width, channels)` to which each image is stretched, with 1 channel for
            grey or 3 for RGB.
        stream: Decode the images on threads when their rows are indexed, instead of holding them
            all in memory. `split` and `Batches` take such `inputs` as they take an array.

    Returns:
        A `Dataset` whose `inputs` are uint8, `(N, height, width, channels)`, and whose `targets`
        are int32 indices into its `classes`, `(N,)`.

    Raises:
        FileError: `path` has fewer than two classes, or holds splits such as `train` and `test`
            instead; a class has no image; or the images would take more than 16 GiB without
            `stream`. An image that cannot be read raises too, with `stream` only once it is used.
        ArgumentError: `shape` is not valid, or two classes' names differ only in letter case.

    >>> from PIL import Image
    >>> for name in ("dog", "cat"):
    ...     (folder / name).mkdir()
    ...     Image.new("RGB", (40, 30)).save(folder / name / "1.png")
    >>> data = fnn.data.read_image_folder(folder, (8, 8, 3))
    >>> data.inputs.shape, data.targets.tolist(), data.classes
    ((2, 8, 8, 3), [0, 1], ('cat', 'dog'))
    """
    reader = Reader.stretching(shape)
    files, labels, classes = labelled_images(path)
    return Dataset(images_of(files, reader, stream), labels, classes)


def images_of(files: Sequence[Path], reader: Reader, stream: bool) -> Any:
    rows = Rows(_Files(files, reader), np.arange(len(files), dtype=np.int32))
    if not stream and rows.nbytes > MAX_FOLDER_BYTES:
        raise FileError(
            f"{len(files):,} images of shape {reader.shape} would take more than "
            f"{MAX_FOLDER_BYTES:,} bytes; stream them, or choose a smaller shape"
        )
    return rows if stream else rows[:]


def labelled_images(
    path: PathLike, known: Sequence[str] | None = None
) -> tuple[list[Path], NDArray[np.int32], tuple[str, ...]]:
    """The files, their labels, and the classes: any that are `known`, and then the others."""
    folders = _subfolders(path)
    if len({name.lower() for name in folders} & _SPLITS) > 1:
        raise FileError(f"{path} holds splits, {sorted(folders)}, not classes; name one of them")
    if len(folders) < (1 if known else 2):
        raise FileError(f"{path} needs a subfolder for each class; it has {sorted(folders)}")
    classes = tuple(sorted(folders)) if known else check_classes(sorted(folders), str(path))
    others = [p for p in local(path).iterdir() if p.is_file() and not _is_litter(p.name)]
    files, labels = [], []
    for label, name in enumerate(classes):
        found = files_under(folders[name])
        images = [p for p in found if p.suffix.lower() in SUFFIXES]
        if not images:
            raise FileError(f"{folders[name]} holds no image ({', '.join(FORMATS)})")
        others += [p for p in found if p.suffix.lower() not in SUFFIXES]
        files += images
        labels += [label] * len(images)
    if others:
        warnings.warn(
            f"left out {len(others)} files that are not images of a class, or are links to "
            f"folders, such as {min(others)}",
            stacklevel=3,
        )
    return files, *relabelled(np.array(labels), classes, known or classes)


def splits_of(path: Path) -> tuple[Path, Path | None]:
    """The folder to train on and any to validate on. One that is for testing is left alone."""
    folders = {name.lower(): folder for name, folder in _subfolders(path).items()}
    training, validation = (sorted(names & folders.keys()) for names in (_TRAINING, _VALIDATION))
    # A lone "train" among other names is a class of vehicle.
    if len(training) != 1 or (len(folders) > 1 and len(_SPLITS & folders.keys()) < 2):
        return path, None
    return folders[training[0]], folders[validation[0]] if validation else None


def files_under(folder: Path) -> list[Path]:
    found = (p for p in folder.rglob("*") if p.is_symlink() or not p.is_dir())
    return sorted(p for p in found if not any(map(_is_litter, p.relative_to(folder).parts)))


def _subfolders(path: PathLike) -> dict[str, Path]:
    """By the same name whichever system wrote it: macOS stores accents apart from their letters."""
    if not (root := local(path)).is_dir():
        raise FileError(f"{path} is not a folder")
    folders = (p for p in root.iterdir() if p.is_dir() and not _is_litter(p.name))
    return {unicodedata.normalize("NFC", folder.name): folder for folder in folders}


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER
