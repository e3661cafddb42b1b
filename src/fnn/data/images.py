"""Reading image files."""

import numpy as np
from numpy.typing import NDArray

from fnn.core.errors import ArgumentError, FileError
from fnn.core.files import PathLike

MAX_PIXELS = 80_000_000


def read_image(
    path: PathLike, shape: tuple[int, int, int], *, invert: bool = False
) -> NDArray[np.uint8]:
    """An image file as bytes of `shape`, `(height, width, channels)`, with 1 or 3 channels.

    It is turned as its EXIF tag says, and stretched to the size. `invert` turns dark ink on white
    paper into MNIST's light on black. Transparent parts come out black either way.
    """
    from PIL import Image, ImageOps

    if len(shape) != 3 or shape[2] not in (1, 3):
        raise ArgumentError(f"shape must be (height, width, 1 or 3); got {shape}")
    try:
        with Image.open(path) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            image = ImageOps.exif_transpose(opened)
        if image.mode == "F":
            raise ValueError("its pixels are floats, of no known range; save it with 8 or 16 bits")
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them
            image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white" if invert else "black")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        image = image.convert("L" if shape[2] == 1 else "RGB")
        image = image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"cannot read the image {path}: {cause}") from error
    return np.array(ImageOps.invert(image) if invert else image).reshape(shape)
