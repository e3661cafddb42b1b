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
    monkeypatch.setattr(images, "MAX_PIXELS", 24)
    with pytest.raises(OSError, match="more than 24 pixels"):
        read(GREY.resize((5, 5)), tmp_path)


def test_a_header_that_claims_billions_of_pixels_is_refused(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 100000 100000 255 ")
    with pytest.raises(OSError, match="huge.pgm.*exceeds limit"):
        fnn.data.read_image(tmp_path / "huge.pgm", (6, 4, 1))


def folder(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        GREY.save(root / name, format="PNG")
    return root


def test_a_folder_as_people_keep_it_gives_its_images_and_classes(tmp_path):
    litter = ".DS_Store", "b/._1.png", "b/Thumbs.db", "__MACOSX/1.png", ".ipynb_checkpoints/1.png"
    folder(tmp_path, "b/1.PNG", "b/more/2.png", "cafe\u0301/1.JPEG", *litter)
    Image.new("RGB", (50, 9), (70, 70, 70)).save(tmp_path / "b/3.bmp")
    read = fnn.data.read_image_folder(tmp_path, (6, 4, 1))
    assert (read.classes, read.targets.tolist()) == (("b", "café"), [0, 0, 0, 1])
    assert np.array_equal(read.inputs[..., 0], [PIXELS, np.full((6, 4), 70), PIXELS, PIXELS])
    with pytest.warns(UserWarning, match="left out 2 files .*4.heic"):
        fnn.data.read_image_folder(folder(tmp_path, "b/4.heic", "loose.png"), (6, 4, 1))
    with pytest.raises(OSError, match="would take more than"), pytest.warns(UserWarning):
        fnn.data.read_image_folder(
            folder(tmp_path, *(f"b/{i}.png" for i in range(99))), (8000, 8000, 3)
        )


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.png"], "needs a subfolder for each class"),
        (["train/a/1.png", "Test/a/1.png"], "holds splits"),
        (["a/1.png", "b/.hidden.png"], "b holds no image"),
    ],
)
def test_a_folder_of_another_layout_names_the_cause(names, message, tmp_path):
    with pytest.raises(OSError, match=message):
        fnn.data.read_image_folder(folder(tmp_path, *names), (6, 4, 1))


@pytest.mark.parametrize("suffix", ["tif", "png", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_reads_as_it_looks(orientation, suffix, tmp_path):
    pixels, exif = np.arange(32, dtype="u1").reshape(4, 8) * 7, Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    upright = pixels.T if orientation > 4 else pixels
    looks = np.flip(upright, [(), 1, (0, 1), 0][(orientation - 1) % 4])
    got = fnn.data.read_image(tmp_path / f"a.{suffix}", (*looks.shape, 1))
    assert np.array_equal(got[..., 0], looks)


def test_a_tiff_of_16_bits_in_which_zero_is_white_and_one_of_unknown_range(tmp_path):
    Image.fromarray(np.uint16([[0, 65535]])).save(tmp_path / "a.tif", tiffinfo={262: 0})
    assert fnn.data.read_image(tmp_path / "a.tif", (1, 2, 1)).ravel().tolist() == [255, 0]
    Image.fromarray(np.int32([[0, 255]])).save(tmp_path / "a.tif")
    with pytest.raises(fnn.Error, match="no known range"):
        fnn.data.read_image(tmp_path / "a.tif", (1, 2, 1))
