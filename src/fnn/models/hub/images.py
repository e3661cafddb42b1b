"""From images to a model's input, as its checkpoint says."""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.paths import describe
from fnn.data.images import open_image
from fnn.files import PathLike
from fnn.models.hub.config import Config
from fnn.models.hub.files import Repository

_FILE = "preprocessor_config.json"
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_CLIP = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}  # Pillow's numbers


class ImagePreprocessor:
    """See `fnn.models.preprocessor`. It resizes with Pillow, and then cuts out the centre."""

    _size: int | tuple[int, int] | None  # that of the shorter side, or of both
    _crop: tuple[int, int] | None

    def __init__(self, repository: Repository, config: dict[str, Any]) -> None:
        self._repository, self._timm = repository, "architecture" in config
        if self._timm:
            self._read_timm(Config(config).section("pretrained_cfg"))
        else:
            self._channels = Config(config).among("num_channels", 3, 1)
            usual = "Bit" if config.get("model_type") == "dinov2" else "ViT"
            self._read_transformers(Config(repository.json(_FILE)), usual)

    def __call__(self, images: Any) -> NDArray[np.float32]:
        """`(batch, height, width, channels)`, from one image or from several."""
        several = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
        arrays = [pixels_of(self, image) for image in (images if several else [images])]
        if len(shapes := {array.shape for array in arrays}) != 1:
            raise ShapeError(f"a batch needs images of one size; these come to {sorted(shapes)}")
        mean, deviation = np.float32(self._mean), np.float32(self._deviation)
        batch = (np.stack(arrays) * self._scale).astype(np.float32)
        return np.asarray((batch - mean) / deviation, np.float32)

    def save(self, folder: PathLike) -> None:
        self._repository.copy([_FILE], folder)

    def _read_timm(self, options: Config) -> None:
        self._channels, height, width = options.get("input_size", (3, 224, 224))
        share, self._crop = options.real("crop_pct", 0.875), (height, width)
        sides = math.floor(height / share), math.floor(width / share)
        squashed = options.among("crop_mode", "center", "squash") == "squash"
        if height != width and not squashed:
            options.refuse("input_size")
        self._size = sides if squashed else sides[0]
        self._filter = _FILTERS[options.among("interpolation", "bicubic", *_FILTERS)]
        self._scale = 1 / 255
        self._mean, self._deviation = (
            options.get("mean", _IMAGENET[0]),
            options.get("std", _IMAGENET[1]),
        )

    def _read_transformers(self, options: Config, usual: str) -> None:
        kind = str(
            options.get("image_processor_type") or options.get("feature_extractor_type") or usual
        )
        if not kind.startswith(("ViT", "Bit")):
            raise ArgumentError(
                f"the config has image_processor_type={kind!r:.80}, which fnn lacks"
            )
        options.refuse("do_pad")
        bit = kind.startswith("Bit")
        size = options.get("size", 224)
        size = size if bit and isinstance(size, int) else _sides(options, "size")
        self._size = size if options.flag("do_resize", True) else None
        crop = _sides(options, "crop_size") if options.flag("do_center_crop", bit) else None
        self._crop = (crop, crop) if isinstance(crop, int) else crop
        self._filter = options.among("resample", 3 if bit else 2, *range(6))
        self._scale = (
            options.real("rescale_factor", 1 / 255) if options.flag("do_rescale", True) else 1
        )
        mean, deviation = _CLIP if bit else (0.5, 0.5)
        self._mean, self._deviation = 0, 1
        if options.flag("do_normalize", True):
            self._mean, self._deviation = (
                options.get("image_mean", mean),
                options.get("image_std", deviation),
            )


def scaling_of(prepare: ImagePreprocessor) -> tuple[list[float], list[float]]:
    """The `offset` and `scale` with which `(pixels - offset) / scale` is the model's input."""
    offset, scale = (np.ravel(x) / prepare._scale for x in (prepare._mean, prepare._deviation))
    return offset.tolist(), scale.tolist()


def resizing_of(prepare: ImagePreprocessor) -> dict[str, Any]:
    """What `pixels_of` does: `resize` is the shorter side or both, with Pillow's `filter`."""
    return {"resize": prepare._size, "filter": prepare._filter, "centre_crop": prepare._crop}


def pixels_of(prepare: ImagePreprocessor, given: Any) -> NDArray[np.uint8]:
    """One image, resized but not yet normalized."""
    image = _opened(given).convert("RGB" if prepare._channels == 3 else "L")
    if isinstance(size := prepare._size, int):
        longer = int(size * max(image.size) / min(image.size))
        size = (size, longer) if image.height <= image.width else (longer, size)
    if size:
        image = image.resize(size[::-1], prepare._filter)
    if prepare._crop:
        spare = image.height - prepare._crop[0], image.width - prepare._crop[1]
        top, left = (round(n / 2) if prepare._timm else n // 2 for n in spare)
        image = image.crop((left, top, left + prepare._crop[1], top + prepare._crop[0]))
    return np.atleast_3d(np.asarray(image))


def is_for_images(config: dict[str, Any]) -> bool:
    return "architecture" in config or config.get("model_type") in ("vit", "dinov2")


def _sides(options: Config, key: str) -> int | tuple[int, int]:
    if not isinstance(options.get(key), dict):
        return options.pair(key, 224)
    sides = options.section(key)
    sides.refuse("longest_edge", "max_height", "max_width")
    if sides.get("shortest_edge"):
        return sides.count("shortest_edge", 224)
    return sides.count("height", 224), sides.count("width", 224)


def _opened(image: Any) -> Any:
    from PIL import Image

    if isinstance(image, str | os.PathLike):
        return open_image(image)
    if isinstance(image, Image.Image):
        return image
    pixels = np.asarray(image)
    if (
        pixels.dtype != np.uint8
        or pixels.ndim not in (2, 3)
        or np.atleast_3d(pixels).shape[2] not in (1, 3, 4)
    ):
        raise ShapeError(
            f"expected a path, a Pillow image, or bytes of shape (height, width, channels); "
            f"got {describe(pixels)}"
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
