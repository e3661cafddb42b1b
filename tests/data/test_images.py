import numpy as np
import pytest
from PIL import Image

import fnn
from fnn.data import images

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4), np.uint8)
GREY = Image.fromarray(PIXELS)


def read(image, tmp_path, name="image.PNG", invert=False, **options):
    image.save(tmp_path / name, **options)
    return fnn.data.read_image(tmp_path / name, (6, 4, 1), invert=invert)[..., 0]


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "LA"])
def test_every_colour_mode_gives_the_same_pixels(mode, tmp_path):
    assert np.array_equal(read(GREY.convert(mode), tmp_path), PIXELS)


def test_sixteen_bits_are_scaled_and_exif_rotation_is_applied(tmp_path):
    assert np.array_equal(read(Image.fromarray(np.uint16(PIXELS) * 257), tmp_path), PIXELS)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    assert np.array_equal(read(Image.fromarray(np.rot90(PIXELS)), tmp_path, exif=exif), PIXELS)


def test_dark_ink_on_paper_or_on_transparency_inverts(tmp_path):
    assert np.array_equal(read(Image.fromarray(255 - PIXELS), tmp_path, invert=True), PIXELS)
    ink = Image.merge("LA", [Image.new("L", GREY.size), GREY])
    assert np.array_equal(read(ink, tmp_path, invert=True), PIXELS)


def test_a_large_image_is_averaged_down(tmp_path):
    stripes = Image.fromarray(np.uint8(np.indices((600, 400))[0] % 2 * 200))
    assert abs(read(stripes, tmp_path) - 100.0).max() <= 1


def test_a_broken_or_oversized_image_is_refused_by_name(tmp_path, monkeypatch):
    (tmp_path / "notes.png").write_text("not an image")
    for name in ("notes.png", "absent.png"):
        with pytest.raises(OSError, match=f"cannot read the image .*{name}"):
            fnn.data.read_image(tmp_path / name, (6, 4, 1))
    monkeypatch.setattr(images, "MAX_PIXELS", 23)
    with pytest.raises(OSError, match="more than 23 pixels"):
        read(GREY, tmp_path)
