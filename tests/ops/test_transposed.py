import functools

import numpy as np
import pytest

import fnn
from fnn.ops import transposed
from fnn.ops.windows import Windows
from tests.ops.test_convolution import random_problem, with_gradients
from tests.support import assert_close, normal


@pytest.mark.parametrize("seed", range(8))
def test_the_subpixel_form_equals_the_plain_one(seed):
    x, w, options = random_problem(np.random.default_rng(seed), lambda *_: True)
    options["padding"] = np.minimum(
        options["padding"], np.array(x.shape[1:-1])[:, None] // 3
    ).tolist()
    geometry = (
        x.shape[1:-1],
        w.shape[:-2],
        options["stride"],
        options["dilation"],
        options["padding"],
    )
    plain = functools.partial(transposed.plain, windows=Windows(*geometry))
    dy = normal(*plain(x, w).shape)
    tuned = functools.partial(fnn.ops.conv_transpose, **options)
    assert_close(with_gradients(tuned, (x, w), dy), with_gradients(plain, (x, w), dy))


@pytest.mark.parametrize(("window", "stride"), [(3, 2), (4, 2), (1, 3), (2, 1)])
def test_same_padding_is_the_adjoint_of_a_same_convolution(window, stride):
    w, dy = normal(window, 2, 3), normal(1, 4, 3)
    conv = functools.partial(fnn.ops.conv, stride=stride, padding="SAME")
    expected = with_gradients(conv, (normal(1, 4 * stride, 2), w), dy)[1]
    assert_close(
        fnn.ops.conv_transpose(dy, w.swapaxes(1, 2), stride=stride, padding="SAME"), expected
    )
