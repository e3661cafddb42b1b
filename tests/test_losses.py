import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn import losses, metrics
from tests.support import arrays, assert_close, cases, normal

LOGITS, LABELS = normal(6, 4), np.array([0, 3, 1, 2, 2, 0])
PROBABILITIES = np.exp(np.float64(LOGITS)) / np.exp(np.float64(LOGITS)).sum(1, keepdims=True)
ON_LABELS = pytest.mark.parametrize(
    ("measure", "scores", "expected"),
    [
        (losses.cross_entropy, LOGITS, -np.log(PROBABILITIES[range(6), LABELS])),
        (
            losses.cross_entropy_from_probabilities,
            PROBABILITIES,
            -np.log(PROBABILITIES[range(6), LABELS]),
        ),
        (metrics.accuracy, LOGITS, LOGITS.argmax(1) == LABELS),
    ],
    ids=["logits", "probabilities", "accuracy"],
)
ON_TARGETS = pytest.mark.parametrize(
    "loss", [losses.squared_error, losses.absolute_error, losses.huber, losses.binary_cross_entropy]
)


@cases("ops", lambda case: case["op"] == "accuracy" and "quirk" not in case)
def test_accuracy_matches_fluid(name, case):
    ref = arrays("ops", name)
    assert_close(metrics.accuracy(ref["x"], ref["label"], k=case["k"]).mean(), ref["y"][0])


def test_ties_go_to_the_lower_class_for_any_k():
    ref = arrays("ops", "top3_ties")
    top = np.argsort(-ref["x"], 1, kind="stable")[:, :3]
    assert_close(metrics.accuracy(ref["x"], ref["label"], k=3), (top == ref["label"]).any(1))


def test_cross_entropy_matches_fluid_but_for_its_finite_infinity():
    ref, zero = arrays("ops", "cross_entropy"), arrays("ops", "cross_entropy_zero")
    assert_close(losses.cross_entropy_from_probabilities(ref["x"], ref["label"]), ref["y"][:, 0])
    assert_close(losses.cross_entropy(np.log(ref["x"]), ref["label"]), ref["y"][:, 0])
    got = losses.cross_entropy_from_probabilities(zero["x"], zero["label"])
    assert got[0] == np.inf
    assert_close(got[1:], zero["y"][1:, 0])


def test_the_gradient_of_cross_entropy_is_softmax_minus_one_hot():
    grad = jax.grad(lambda x: losses.cross_entropy(x, LABELS).sum())(LOGITS)
    assert_close(grad, PROBABILITIES - np.eye(4)[LABELS])


def test_huge_and_masked_logits_stay_finite():
    logits = jnp.array([[1e4, 0, -jnp.inf]])
    for labels in (jnp.array([1]), jnp.array([[0.0, 1, 0]])):
        value, grad = jax.value_and_grad(lambda x, y: losses.cross_entropy(x, y)[0])(logits, labels)
        assert_close((value, grad), (1e4, np.array([[1, -1, 0]])))


@ON_LABELS
def test_every_plain_form_of_labels_gives_the_same_value(measure, scores, expected):
    for labels in (LABELS, LABELS[:, None], np.uint8(LABELS), np.eye(4)[LABELS]):
        assert_close(measure(scores, labels), expected)
    assert_close(measure(scores.reshape(2, 3, 4), LABELS.reshape(2, 3)), expected.reshape(2, 3))
    assert measure(jnp.bfloat16(scores), LABELS).dtype == jnp.float32


@ON_LABELS
def test_any_other_form_of_labels_raises(measure, scores, expected):
    for labels in (
        LABELS[:5],
        LABELS[None],
        LABELS[:1],
        LABELS * 1.0,
        np.eye(4, dtype=int)[LABELS],
    ):
        with pytest.raises(ValueError, match=r"need integer labels of shape \(6,\)"):
            measure(scores, labels)
    with pytest.raises(ValueError, match="must sum to 1"):
        measure(scores, np.ones((6, 4)))
    with pytest.raises(ValueError, match="two or more classes"):
        measure(scores[:, :1], LABELS * 0)


@ON_LABELS
@pytest.mark.parametrize("bad", [4, -1, -100])
def test_a_label_out_of_range_is_never_a_plausible_number(measure, scores, expected, bad):
    labels = np.array([bad, *LABELS[1:]])
    with pytest.raises(ValueError, match=f"label {bad} is outside the range 0 to 3"):
        measure(scores, labels)
    got = jax.jit(measure)(scores, labels)
    assert np.isnan(got[0])
    assert_close(got[1:], expected[1:])


def test_logits_given_as_probabilities_raise():
    with pytest.raises(ValueError, match="must be probabilities"):
        losses.cross_entropy_from_probabilities(LOGITS, LABELS)


def test_nan_scores_are_not_counted_as_hits():
    assert np.isnan(metrics.accuracy(jnp.array([[jnp.nan, 0]]), jnp.array([0])))
    with pytest.raises(ValueError, match="only 4 classes"):
        metrics.accuracy(LOGITS, LABELS, k=5)


@ON_TARGETS
def test_a_column_pairs_row_by_row_and_nothing_broadcasts(loss):
    a, b = normal(5), np.linspace(0, 1, 5)
    assert_close(loss(a[:, None], b), loss(a, b))
    assert_close(loss(a, b[:, None]), loss(a, b))
    for targets in (b[:4], b[None], b[:1], np.ones((5, 2)), 1.0):
        with pytest.raises(ValueError, match="do not pair"):
            loss(a[:, None], targets)


def test_squared_error_of_bytes_does_not_wrap_around():
    assert losses.squared_error(np.uint8([1]), np.uint8([201])) == 40_000


def test_binary_labels_outside_zero_to_one_are_never_a_plausible_number():
    with pytest.raises(ValueError, match="label -1 is outside the range 0 to 1"):
        losses.binary_cross_entropy(normal(2), np.array([-1, 1]))
    assert np.isnan(jax.jit(losses.binary_cross_entropy)(normal(2), np.array([2, 1]))).tolist() == [
        True,
        False,
    ]


@pytest.mark.parametrize("measure", [losses.weighted_cross_entropy, metrics.weighted_accuracy])
@pytest.mark.parametrize("class_weights", [None, [1.0, 2, 3, 0]])
def test_only_the_named_label_is_ignored(measure, class_weights):
    def weighted(labels):
        return measure(LOGITS, labels, ignore=-100, class_weights=class_weights)

    labels = np.array([-100, -1, 4, 0, 0, 0])
    with pytest.raises(ValueError, match="label -1 is outside"):
        weighted(labels)
    got = jax.jit(weighted)(labels)
    assert got.weights.tolist() == [0, 1, 1, 1, 1, 1]
    assert np.isnan(got.values).tolist() == [False, True, True, False, False, False]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


SCORES, SHARES = normal(3, 4), softmax(normal(3, 4, seed=1))
# A loss, its two arguments, and a value that spoils a row of the second.
SPOILABLE = [
    *((loss, SCORES, SHARES, np.nan) for loss in (losses.squared_error, losses.absolute_error)),
    (losses.huber, SCORES, SHARES, np.inf),
    (losses.binary_cross_entropy, SCORES, SHARES, np.nan),
    (losses.binary_cross_entropy, SCORES, SHARES, -1),
    (losses.kl_divergence, SCORES, SHARES, np.nan),
    (losses.cross_entropy, SCORES, SHARES, np.nan),
    (losses.cross_entropy, SCORES, np.arange(3), -100),
    (losses.cross_entropy_from_probabilities, softmax(SCORES), np.arange(3), 7),
]


def test_every_loss_is_spoilt_below():
    assert {row[0].__name__ for row in SPOILABLE} == {*losses.__all__} - {"weighted_cross_entropy"}


@pytest.mark.parametrize(("loss", "predictions", "targets", "junk"), SPOILABLE)
def test_a_masked_row_adds_nothing_to_the_gradient_and_a_counted_one_spoils_it(
    loss, predictions, targets, junk
):
    @jax.jit
    def gradients(predictions, targets, counted):
        def whole(predictions):
            return jnp.where(counted, loss(predictions, targets).T, 0).sum()

        def by_rows(predictions):
            return jnp.where(counted, jax.vmap(loss)(predictions, targets).T, 0).sum()

        return [jax.grad(total)(predictions) for total in (whole, by_rows)]

    counted = np.array([True, False, True])
    want = gradients(predictions, targets, counted)
    bad_predictions, bad_targets = predictions.copy(), targets.copy()
    bad_predictions[1], bad_targets[1] = np.nan, junk
    for pair in (predictions, bad_targets), (bad_predictions, targets):
        assert_close(gradients(*pair, counted), want)
        for grad in gradients(*pair, np.ones(3, bool)):
            assert np.isnan(grad).any(1).tolist() == [False, True, False]


@pytest.mark.thorough
@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_class_of_weight_zero_keeps_its_smoothing_term(size):
    logits, labels, weights = normal(5, 4), np.array([0, 0, 1, 2, -1]), np.array([0, 2, 5, 0.5])
    logits[4] = np.nan
    log_p = np.log(softmax(np.float64(logits[:4])))
    picked = weights[labels[:4]] * log_p[range(4), labels[:4]]
    want = -(0.8 * picked.sum() + 0.2 * (log_p * weights).mean(1).sum()) / 7

    def objective(model, batch):
        options = {"class_weights": weights, "ignore": -1, "label_smoothing": 0.2}
        return {
            "loss": losses.weighted_cross_entropy(
                batch[0] + model(0 * SCORES[0]), batch[1], **options
            )
        }

    model, data = fnn.nn.Linear(4, 4), fnn.data.Batches((logits, labels), size)
    state = fnn.TrainState.create(model, optax.sgd(1), jax.random.key(0))
    assert fnn.evaluate(model, objective, state, data)["loss"] == pytest.approx(want, rel=1e-5)
    p = np.exp(log_p)
    slopes = 0.8 * weights[labels[:4], None] * (p - np.eye(4)[labels[:4]])
    slopes += 0.2 * (p * weights.sum() - weights) / 4
    grads = fnn.compute_gradients(model, objective, state, (logits, labels), microbatches=size)[0]
    assert_close(grads["bias"], slopes.sum(0) / 7)


def test_a_weighted_loss_with_smoothing_can_be_mapped_and_masked_again():
    shares, labels = np.array([0, 2, 3, 4.0]), np.array([[1, 0, 0], [0, 0, 2]])
    real, logits = np.array([[1, 1, 0], [1, 0, 1]]), normal(2, 3, 4)
    log_p = np.log(np.exp(np.float64(logits)) / np.exp(np.float64(logits)).sum(-1, keepdims=True))
    own = shares[labels] * np.take_along_axis(log_p, labels[..., None], -1)[..., 0]
    expected = -((0.9 * own + 0.1 * (log_p * shares).mean(-1)) * real).sum() / (2 + 3)

    def objective(_, batch):
        options = {"class_weights": shares, "label_smoothing": 0.1}
        loss = jax.vmap(lambda *pair: fnn.losses.weighted_cross_entropy(*pair, **options))(*batch)
        return {"loss": fnn.Weighted(loss.values, loss.weights * real)}

    batch = np.where(real[..., None], logits, np.nan), labels
    got = fnn.evaluate(fnn.nn.Identity(), objective, ({}, {}), [batch])["loss"]
    assert got == pytest.approx(expected, rel=1e-5)


def test_replicated_logits_get_the_sum_of_their_gradients_under_shard_map():
    logits, labels, whole = normal(2, 3), np.array([0, 1, 2, 0]), jax.P()
    grad = jax.grad(lambda x, y: fnn.losses.cross_entropy(x, y).sum())
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "d")
    mapped = jax.shard_map(grad, mesh=mesh, in_specs=(whole, jax.P("d")), out_specs=whole)
    expected = 2 * jax.nn.softmax(logits) - np.eye(3)[labels].reshape(2, 2, 3).sum(0)
    assert_close(jax.jit(mapped)(logits, labels), expected)


def test_a_nan_label_is_no_hit():
    assert np.isnan(fnn.metrics.accuracy(np.eye(2)[:1], np.full((1, 2), np.nan))).all()


def test_accuracy_says_what_to_write_for_a_single_logit():
    logits, labels = np.float32([1, 2, -1]), np.array([1, 1, 0])
    for measure in metrics.accuracy, metrics.weighted_accuracy:
        for given in (logits, labels), (logits, 1.0 * labels), (logits[:, None], labels):
            with pytest.raises(fnn.Error, match=r"> 0\) == labels"):
                measure(*given)
    assert jax.jit(metrics.accuracy)(logits, np.float32([0, 1, 0])) == 1  # one sample's one-hot row


@pytest.mark.parametrize(
    ("metric", "each", "pooled"),
    [(metrics.rmse, [1, 3], 5**0.5), (metrics.r2, [0, -1.25], -1)],
)
def test_the_shape_of_the_weights_does_not_change_what_an_output_is(metric, each, pooled):
    targets = np.float32([[-1, -2], [1, 2]])
    predictions, ones, measure = targets + np.float32([1, 3]), np.ones((2, 2)), jax.jit(metric)
    for weights, expected in (None, np.mean(each)), (ones, np.mean(each)), (ones * [1, 0], each[0]):
        assert float(measure(predictions, targets, weights=weights)) == pytest.approx(expected)
    assert np.isnan(float(measure(predictions, targets, weights=0 * ones)))
    steps = predictions[..., None], targets
    assert float(measure(*steps, weights=ones)) == pytest.approx(pooled)
    objective = fnn.supervised(losses.squared_error, score=metric)
    assert float(jax.jit(lambda: objective(lambda x: x, steps)["score"])()) == pytest.approx(pooled)


def test_probabilities_in_place_of_a_single_logit_get_a_warning():
    probabilities = np.linspace(0.02, 0.98, 20)
    with pytest.warns(UserWarning, match="look like probabilities"):
        metrics.f1(probabilities, probabilities > 0.5)
    assert float(metrics.f1(probabilities - 0.5, probabilities > 0.5)) == 1
