"""Each metric over uneven batches, microbatches and devices, against scikit-learn on all rows."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

import fnn
from fnn import metrics, nn
from tests.support import KEY, normal

pytestmark = pytest.mark.slow

FOUR = fnn.parallel.data_parallel("cpu")
SCORES = {"f1": sk.f1_score, "precision": sk.precision_score, "recall": sk.recall_score}


def evaluate(measures, outputs, targets, weights, way):
    def objective(model, batch):
        found = {name: fn(*batch[:2], weights=batch[2]) for name, fn in measures.items()}
        return {"loss": 0.0, **found}

    arrays = outputs, targets, weights
    if way == "microbatches":
        state = fnn.TrainState.create(nn.Identity(), optax.sgd(1), KEY)
        step = fnn.make_step(nn.Identity(), objective, optax.sgd(1), microbatches=4)
        return jax.tree.map(np.asarray, jax.jit(step)(state, arrays)[1], is_leaf=is_tally)
    data = fnn.data.Batches(arrays, 50)
    if way == "devices":
        data = [jax.tree.map(lambda a, s=s: a[s], arrays) for s in (slice(33), slice(33, None))]
    placement = FOUR if way == "devices" else None
    return fnn.evaluate(nn.Identity(), objective, ({}, {}), data, placement=placement)


def is_tally(node):
    return isinstance(node, metrics.Tally)


def assert_matches(got, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(
            got[name],
            value,
            0 if "auc" in name else 1e-5,
            1e-3 if "auc" in name else 0,
            err_msg=name,
        )


def weights_with_junk(outputs):
    """Some weights are zero, and hide NaN."""
    weights = np.float32(np.random.default_rng(0).choice([0, 0.5, 1, 3], len(outputs)))
    return np.where((weights == 0).reshape(-1, *[1] * (outputs.ndim - 1)), np.nan, outputs), weights


WAYS = pytest.mark.parametrize("way", ["batches", "devices", "microbatches"])


@WAYS
def test_several_classes(way):
    logits = 2 * normal(203, 5)
    labels = (logits + 3 * normal(203, 5, seed=1)).argmax(1)
    given, w = weights_with_junk(logits)
    chosen, probabilities = logits.argmax(1), softmax(np.float64(logits), 1)
    measures = {"confusion": metrics.confusion_matrix, "perplexity": metrics.perplexity}
    expected = {
        "confusion": sk.confusion_matrix(labels, chosen, sample_weight=w),
        "perplexity": np.exp(sk.log_loss(labels, probabilities, sample_weight=w)),
    }
    for average in "macro", "micro", "weighted", None:
        options = {"average": average, "sample_weight": w}
        for name, theirs in SCORES.items():
            measures[f"{name} {average}"] = functools.partial(vars(metrics)[name], average=average)
            expected[f"{name} {average}"] = theirs(labels, chosen, **options)
        if average != "micro":
            measures[f"auc {average}"] = functools.partial(metrics.auc, average=average)
            expected[f"auc {average}"] = sk.roc_auc_score(
                labels, probabilities, multi_class="ovr", **options
            )
    assert_matches(evaluate(measures, given, np.where(w == 0, -7, labels), w, way), expected)


@WAYS
@pytest.mark.parametrize("shape", [(203,), (203, 3)], ids=["single", "multilabel"])
def test_sigmoid_outputs(way, shape):
    logits = normal(*shape)
    labels = np.int32(logits + normal(*shape, seed=1) > 0.5)
    (given, w), many = weights_with_junk(logits), len(shape) > 1
    options = {"average": "macro" if many else "binary", "sample_weight": w}
    expected = {name: theirs(labels, logits > 0, **options) for name, theirs in SCORES.items()}
    expected["auc"] = sk.roc_auc_score(labels, logits, sample_weight=w)
    measures = {name: functools.partial(vars(metrics)[name], multilabel=many) for name in expected}
    assert_matches(evaluate(measures, given, labels, w, way), expected)


@WAYS
@pytest.mark.parametrize("shape", [(203,), (203, 2)])
def test_regression_also_around_a_large_mean(way, shape):
    for mean in 0, 1e3, -1e6:
        targets = np.float32(mean + np.sort(normal(*shape), 0))  # so the batches' means differ
        outputs = targets + 0.5 * normal(*shape, seed=1)
        given, w = weights_with_junk(outputs)
        exact = np.float64(targets), np.float64(outputs)
        expected = {
            "r2": sk.r2_score(*exact, sample_weight=np.float64(w)),
            "rmse": sk.root_mean_squared_error(*exact, sample_weight=w),
        }
        assert_matches(
            evaluate({"r2": metrics.r2, "rmse": metrics.rmse}, given, targets, w, way), expected
        )


@pytest.mark.parametrize("count", [12, 300, 20_000])
def test_auc_for_scores_of_any_scale_and_with_ties(count):
    rng, auc = np.random.default_rng(count), jax.jit(metrics.auc)
    for scale in 1e-5, 1e-3, 0.1, 1, 30, 1e3:
        for centre in 0, 3 * scale, -6:
            for draw in rng.normal, rng.laplace, lambda size: rng.integers(0, 3, size):
                labels = np.arange(count) % 4 == 0
                scores = np.float32(centre + scale * (draw(size=count) + labels))
                expected = sk.roc_auc_score(labels, scores)
                assert float(auc(scores, labels)) == pytest.approx(expected, abs=1e-3)


@WAYS
@pytest.mark.parametrize("scale", [1e-4, 0.03, 1e4])
def test_auc_when_the_batches_have_scores_in_different_ranges(way, scale):
    spread = np.sort(normal(203, 1), 0) * np.linspace(0, 2, 203)[:, None] + normal(203, 3) / 4
    logits = np.float32([2, 0, -1] + scale * spread * [1, -1, 0.5])
    labels = np.int32(spread + normal(203, 3, seed=1) > 0)
    given, w = weights_with_junk(logits)
    measures = {"auc": functools.partial(metrics.auc, multilabel=True, average=None)}
    expected = {"auc": sk.roc_auc_score(labels, logits, average=None, sample_weight=w)}
    assert_matches(evaluate(measures, given, labels, w, way), expected)


def test_an_auc_that_cannot_be_right_says_so():
    scores, labels = np.float32([-30, 30, *(5 + 1e-2 * normal(500))]), np.arange(502) % 2
    with pytest.warns(UserWarning, match="more bins"):
        float(metrics.auc(scores, labels))
    tally = metrics.auc(scores, labels, bins=2**20)
    assert float(tally) == pytest.approx(sk.roc_auc_score(labels, scores), abs=1e-3)
    assert np.isnan(float(jax.tree.map(jnp.add, tally, tally)))


def test_auc_tells_confident_softmaxes_apart():
    margins = np.float32([40, 50, 60, 70, -np.inf])
    logits = np.stack([np.zeros_like(margins), margins], 1)
    assert float(metrics.auc(logits, np.array([0, 1, 0, 1, 0]))) == pytest.approx(5 / 6)


def test_a_class_that_never_occurs_has_a_stated_value():
    # Class 2 is only chosen, class 3 only labelled, and class 4 neither.
    labels, chosen = np.array([0, 0, 1, 1, 3]), np.array([0, 2, 1, 0, 1])
    logits = np.eye(5)[chosen] + normal(5, 5) / 10
    for name, theirs in SCORES.items():
        ours = vars(metrics)[name]
        assert float(ours(logits, labels)) == pytest.approx(
            theirs(labels, chosen, average="macro", zero_division=0)
        )
        assert np.asarray(ours(logits, labels, average=None))[2:].tolist() == [0, 0, 0]
    each = [sk.roc_auc_score(labels == c, softmax(logits, 1)[:, c]) for c in (0, 1, 3)]
    assert float(metrics.auc(logits, labels)) == pytest.approx(np.mean(each))
    assert np.asarray(metrics.auc(logits, labels, average=None))[[2, 4]].tolist() == [0.5, 0.5]
    assert float(metrics.auc(logits, 0 * labels)) == 0.5
    with warnings.catch_warnings(action="error"):
        same = np.full(7, 0.1, "f4")
        assert [float(metrics.r2(x, same) + metrics.r2(x, same)) for x in (same, same + 1)] == [
            1,
            0,
        ]


def test_every_form_of_labels_gives_the_same():
    logits, labels = normal(4, 6, 2), np.int32(normal(4, 6) > 0)
    real = normal(4, 6, seed=1) > -0.5
    margin = logits[..., 1] - logits[..., 0]
    expected = sk.f1_score(labels[real], margin[real] > 0)
    for tally in [
        metrics.f1(logits, np.where(real, labels, -100), ignore=-100, average="binary"),
        metrics.f1(logits, np.eye(2)[labels], weights=real, average="binary"),
        metrics.f1(margin, labels, weights=real, average="binary"),
        metrics.f1(margin[..., None], np.float32(labels), weights=real),
        metrics.f1(margin[real], labels[real][:, None] == 1),
    ]:
        assert float(tally) == pytest.approx(expected)


@pytest.mark.parametrize(
    "metric", [metrics.f1, metrics.auc, metrics.confusion_matrix, metrics.perplexity]
)
def test_bad_values_are_named_or_shown(metric):
    def objective(model, batch):
        return {"loss": 0.0, "metric": metric(*batch)}

    with pytest.raises(fnn.ArgumentError, match="label 3 is outside"):
        fnn.evaluate(nn.Identity(), objective, ({}, {}), [(np.eye(3), np.array([0, 1, 3]))])
    spoilt = [(np.diag([1, np.nan, 1]), np.arange(3))]
    assert np.isnan(fnn.evaluate(nn.Identity(), objective, ({}, {}), spoilt)["metric"]).all()
    with pytest.raises(fnn.ShapeError, match="multilabel=True"):
        metric(jnp.eye(3), jnp.eye(3, dtype=int))


@pytest.mark.parametrize("average", ["macro", "micro", "weighted", None])
def test_a_single_logit_is_averaged_as_two_classes_on_request(average):
    logits, labels = normal(40), np.int32(normal(40, seed=1) > 1)
    for name, theirs in SCORES.items():
        ours = vars(metrics)[name](logits, labels, average=average)
        np.testing.assert_allclose(ours, theirs(labels, logits > 0, average=average), 1e-6)


def test_scores_that_look_like_ties_get_a_warning():
    labels = np.arange(400) % 2
    spread = normal(400) + labels
    for scores in 1e-9 * spread, [-20, 20, *(1e-5 * spread[2:] - 8)]:
        with pytest.warns(UserWarning, match="the AUC is rough"):
            float(metrics.auc(np.float32(scores), labels))
