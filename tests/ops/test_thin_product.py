import jax
import numpy as np
import pytest

from fnn.ops import native, products
from tests.support import assert_close, normal


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 7, 33), (1, 515, 530), (16, 391, 401), (5, 9, 20_001)]
)
def test_few_rows_match_float64_and_use_the_kernel_only_in_decoding(shape, transposed):
    x, w = normal(*shape[:2]), normal(*shape[1:], seed=1)
    arguments = x, w.T.copy() if transposed else w

    def lowered():
        return jax.jit(lambda x, w: products.dense(x, w, transposed=transposed)).lower(*arguments)

    assert "thin_product" not in lowered().as_text()
    with products.decoding():
        thin = lowered()
    assert ("thin_product" in thin.as_text()) == bool(
        native.choice().name and jax.default_backend() == "cpu"
    )
    assert_close(thin.compile()(*arguments), np.float64(x) @ w)
