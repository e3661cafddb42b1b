import jax
import numpy as np
import pytest

import fnn
from tests.ops.forms import EACH_FORM, using
from tests.support import CLASSIFICATION, KEY, arrays, assert_close, hwio, nhwc

REF, MODEL = arrays("mnist", "net"), fnn.models.LeNet()
BATCHES = [
    (nhwc(np.float32(x) / 255 * 2 - 1), y)
    for x, y in zip(REF["images"], REF["labels"], strict=True)
]


def tree(prefix):
    """Paddle's arrays as LeNet's. Paddle flattens channels first."""
    fc = REF[f"{prefix}_fc_w"].reshape(50, 16, 10).swapaxes(0, 1).reshape(800, 10)
    weights = {name: hwio(REF[f"{prefix}_{name}_w"]) for name in ("conv1", "conv2")} | {"fc": fc}
    return {name: {"weight": w, "bias": REF[f"{prefix}_{name}_b"]} for name, w in weights.items()}


@EACH_FORM
def test_the_first_step_matches_fluid(form):
    def loss(params, images, labels):
        logits = MODEL.apply(params, images)
        return fnn.losses.cross_entropy(logits, labels).mean(), jax.nn.softmax(logits)

    with using(form):
        got = jax.jit(jax.value_and_grad(loss, has_aux=True))(tree("init"), *BATCHES[0])
    assert_close(got, ((REF["losses"][0], REF["probs0"]), tree("grad0")))


def test_ten_steps_of_adam_match_fluid():
    optimizer = fnn.optim.adam_v1(1e-3)
    state = fnn.TrainState.create(MODEL, optimizer, KEY, params=tree("init"))
    step, seen = jax.jit(fnn.make_step(MODEL, CLASSIFICATION, optimizer)), []
    for batch in BATCHES:
        state, metrics = step(state, batch)
        seen.append([metrics["loss"], metrics["accuracy"]])
    assert_close([*np.array(seen).T], [REF["losses"], REF["accuracies"]], 2e-5)
    assert_close(state.params, tree("final"), 1e-3)


def test_the_classifier_starts_with_the_stated_spread():
    spread = MODEL.init(KEY)["fc"]["weight"].std()
    assert spread == pytest.approx((2 / (800**2 * 10)) ** 0.5, rel=0.03)
