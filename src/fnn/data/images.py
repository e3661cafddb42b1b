"""Reading image files."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn.checks.arguments import check_int
from fnn.core.errors import ArgumentError, FileError
from fnn.files import PathLike, local

MAX_PIXELS = 80_000_000

# Not all that Pillow knows, since it hands some formats to other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0


def read_image(
    path: PathLike, shape: tuple[int, int, int], *, invert: bool = False
) -> NDArray[np.uint8]:
    """Read an image file as an array of a given shape.

    The image is turned upright as its EXIF tag says, and is then stretched to the size by bilinear
    interpolation, whatever its aspect ratio. Transparent parts come out black, even with `invert`.

    Args:
        path: A PNG, JPEG, BMP, GIF, TIFF, WebP or PPM file.
        shape: `(height, width, channels)`, with 1 channel for grey or 3 for RGB.
        invert: Swap dark and light, so that dark ink on white paper looks like MNIST's digits.

    Returns:
        Pixels from 0 to 255 in `shape`. The channels come last, unlike in torchvision.

    Raises:
        FileError: The file is absent, damaged or of another format, has more than 80 million
            pixels, or has pixels of no known range, such as floats.
        ArgumentError: `shape` is not a height, a width, and 1 or 3.

    >>> from PIL import Image
    >>> Image.new("RGB", (40, 30), "red").save(folder / "red.png")
    >>> image = fnn.data.read_image(folder / "red.png", (8, 8, 3))
    >>> image.shape, image[0, 0].tolist()
    ((8, 8, 3), [255, 0, 0])
    """
    from PIL import Image, ImageOps

    check_shape(shape)
    image = open_image(path, 4 * max(shape), "white" if invert else "black")
    image = image.convert("L" if shape[2] == 1 else "RGB")
    image = image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
    return np.array(ImageOps.invert(image) if invert else image).reshape(shape)


def open_image(path: PathLike, enough: int | None = None, paper: str = "black") -> Any:
    """A Pillow image of 8 bits, upright and on `paper`. A large JPEG may shrink to `enough`."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    file = local(path)
    try:
        # Given a name, Pillow maps a plain TIFF's pixels with the sizes that it has once rotated.
        with file.open("rb") as stream, Image.open(stream, formats=FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            opened.draft(None, (enough, enough) if enough else None)
            tags = dict(getattr(opened, "tag_v2", {}))
            image = ImageOps.exif_transpose(opened)
        if image.mode == "F":
            raise ValueError("its pixels are floats, of no known range; save it with 8 or 16 bits")
        if image.mode.startswith("I"):  # Pillow would clip such pixels to 8 bits, not scale them
            image = Image.fromarray(_to_bytes(np.asarray(image), tags))
        if image.has_transparency_data:
            behind = Image.new("RGBA", image.size, paper)
            image = Image.alpha_composite(behind, image.convert("RGBA"))
        return image if image.mode in ("L", "RGBA") else image.convert("RGB")
    except UnidentifiedImageError:
        raise FileError(
            f"cannot read the image {path}: it is none of {', '.join(FORMATS)}"
        ) from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"cannot read the image {path}: {cause}") from error


def _to_bytes(pixels: NDArray[Any], tags: dict[int, Any]) -> NDArray[np.uint8]:
    """Grey pixels of 16 bits, or of as many as a TIFF's `tags` say."""
    (bits, *_) = tags.get(_BITS_PER_SAMPLE, (16,))
    if bits > 16 and (0 < pixels.max() < 2**8 or pixels.max() >= 2**16):  # else as Pillow widens 16
        raise ValueError(f"its pixels have {bits} bits, of no known range; save it with 8 or 16")
    scaled: NDArray[np.uint8] = (
        (pixels / (2 ** min(bits, 16) - 1) * 255 + 0.5).clip(0, 255).astype(np.uint8)
    )
    return 255 - scaled if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else scaled


def check_shape(shape: tuple[int, int, int]) -> None:
    if not isinstance(shape, tuple | list) or len(shape) != 3 or shape[2] not in (1, 3):
        raise ArgumentError(f"shape must be (height, width, 1 or 3); got {shape}")
    if check_int("the height", shape[0]) * check_int("the width", shape[1]) > MAX_PIXELS:
        raise ArgumentError(f"shape {shape} has more than {MAX_PIXELS:,} pixels")
