import jax
import numpy as np
import pytest
from scipy import stats

import fnn
from tests.support import KEY

LABELS = np.array([2, 0, 1])
IMAGES = np.broadcast_to(np.eye(3, dtype="f4")[LABELS][:, None, None], (3, 12, 20, 3))


def mixed(mix, train=True, **options):
    def run(key):
        ctx = fnn.Context(train=train, key=key)
        return fnn.call(mix, fnn.nn.Identity(), {}, ctx, IMAGES, LABELS, 3, **options)[0]

    return jax.tree.map(np.asarray, jax.jit(jax.vmap(run))(jax.random.split(KEY, 400)))


@pytest.mark.parametrize("mix", [fnn.data.mixup, fnn.data.cutmix])
def test_labels_are_blended_as_the_pixels_are_and_only_in_training(mix):
    images, targets = mixed(mix)
    np.testing.assert_allclose(images.mean((2, 3), dtype=float), targets, atol=1e-6)
    assert 0.1 < targets[:, 0, 1].mean() < 0.6
    images, targets = mixed(mix, train=False)
    assert (images == IMAGES).all() and (targets == np.eye(3)[LABELS]).all()


def test_mixup_draws_from_beta_and_cutmix_cuts_a_box():
    shares = mixed(fnn.data.mixup, alpha=0.4)[1][:, 0, 2]
    assert stats.kstest(shares, stats.beta(0.4, 0.4).cdf).pvalue > 0.01
    pasted = mixed(fnn.data.cutmix)[0][:, 0, :, :, 1] == 1
    assert (pasted == pasted.any(2, keepdims=True) & pasted.any(1, keepdims=True)).all()
    assert pasted.any(0).all()
