import collections

import jax
import numpy as np
import pytest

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
