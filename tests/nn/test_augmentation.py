import collections

import jax
import numpy as np
import pytest

import fnn
from fnn import nn
from tests.support import training

IMAGE = np.arange(1, 13, dtype=np.uint8).reshape(3, 4, 1)
PADDED = np.pad(IMAGE, [(1, 1), (1, 1), (0, 0)])


@pytest.mark.parametrize(
    ("layer", "choices", "evaluated"),
    [
        (nn.RandomFlip(), [IMAGE, IMAGE[:, ::-1]], IMAGE),
        (nn.RandomFlip(vertical=True), [IMAGE, IMAGE[::-1]], IMAGE),
        (nn.RandomCrop((3, 2)), [IMAGE[:, j : j + 2] for j in range(3)], IMAGE[:, 1:3]),
        (
            nn.RandomCrop((3, 4), padding=1),
            [PADDED[i : i + 3, j : j + 4] for i, j in np.ndindex(3, 3)],
            IMAGE,
        ),
    ],
)
def test_each_image_gets_each_choice_equally_often_in_training_alone(layer, choices, evaluated):
    changed, _ = jax.jit(layer.run)({}, training(layer), np.stack([IMAGE] * 3600))
    counts = collections.Counter(image.tobytes() for image in np.asarray(changed))
    assert counts == pytest.approx({c.tobytes(): 3600 / len(choices) for c in choices}, abs=100)
    assert np.array_equal(layer.apply({}, IMAGE[None])[0], evaluated)


@pytest.mark.thorough
def test_resized_crops_have_the_areas_and_ratios_that_are_asked_for():
    rows, columns = np.indices((200, 300), "f4")
    images = np.broadcast_to(np.stack([rows, columns], -1), (64, 200, 300, 2))
    layer = fnn.nn.RandomResizedCrop(8, scale=(0.1, 0.3), ratio=(0.5, 1))
    y = np.asarray(layer.run({}, fnn.Context(train=True, key=jax.random.key(0)), images)[0])
    height, width = (8 * (y[:, 4, 4] - y[:, 3, 3])).T
    for values, (low, high) in [
        (height * width / 60_000, layer.scale),
        (width / height, layer.ratio),
    ]:
        assert [values.min(), values.max()] == pytest.approx([low, high], rel=0.1)
    corners = (y[:, 4, 4] + y[:, 3, 3]) / 2 + 0.5 - np.stack([height, width], 1) / 2
    room = [200, 300] - np.stack([height, width], 1)
    assert -0.02 < (corners / room).min() < 0.1 and 0.9 < (corners / room).max() < 1.02


def test_a_nan_pixel_reaches_only_its_neighbours():
    x = np.ones((1, 8, 8, 1), "f4")
    x[0, 0, 0] = np.nan
    assert np.isnan(nn.Upsample(2, method="linear").apply({}, x)).sum() == 9
    assert np.isnan(nn.Resize((16, 16), method="cubic").apply({}, x)).sum() == 25
    assert np.isnan(nn.RandomResizedCrop(8).apply({}, x)).sum() == 1
