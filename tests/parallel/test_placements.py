import functools
import re

import jax
import numpy as np
import optax
import pytest

import fnn
from fnn import nn, parallel
from fnn.data import Batches
from tests.support import (
    CLASSIFICATION,
    KEY,
    assert_close,
    assert_identical,
    blobs,
    compilations,
    normal,
    stateful_net,
)

P, SGD = jax.P, optax.sgd(0.05, momentum=0.5)
TOKENS = np.random.default_rng(0).integers(0, 16, (40, 9))
CNN = nn.Sequential(
    conv=nn.Conv2d(3, 8, 3, bias=False),
    norm=nn.BatchNorm(8),
    act=nn.Tanh(),
    pool=nn.MaxPool2d(2),
    flat=nn.Flatten(),
    drop=nn.Dropout(0.25),
    out=nn.Linear(72, 4),
)
# A model, its data, and rules for tensor parallelism. The CNN's last batch has 7 examples.
JOBS = {
    "cnn": (
        CNN,
        (normal(39, 8, 8, 3), np.arange(39) % 4),
        {"conv": P(None, None, None, "model"), "norm": P("model"), "out/weight": P("model")},
    ),
    "gpt": (
        fnn.models.GPT2(16, context=8, width=16, depth=1, heads=2, dropout=0.1),
        (TOKENS[:, :-1], TOKENS[:, 1:]),
        {
            "**/attention/*/weight": P(None, "model"),
            "**/attention/out/weight": P("model"),
            "**/up/weight": P(None, "model"),
            "**/down/weight": P("model"),
            "tokens": P("model"),
        },
    ),
}
PLACEMENTS = {
    "data": lambda rules: parallel.data_parallel("cpu"),
    "sharded": lambda rules: parallel.fully_sharded("cpu"),
    "tensor": lambda rules: parallel.tensor_parallel(rules, "cpu", size=2),
}


@functools.cache
def trained(job, kind=None):
    model, arrays, rules = JOBS[job]
    placement = kind and PLACEMENTS[kind](rules)
    data = Batches(arrays, 8, shuffle=True)
    return fnn.fit(model, CLASSIFICATION, SGD, data, epochs=4, placement=placement, progress=False)


def vector(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)] or [[]])


def small(data=None, **options):
    data = Batches(blobs(), 8, shuffle=True) if data is None else data
    return fnn.fit(stateful_net(), CLASSIFICATION, SGD, data, progress=False, **options)


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_twenty_steps_match_one_device(job):
    expected, record = trained(job)
    for kind in PLACEMENTS:
        state, history = trained(job, kind)
        assert state.step == 20
        split = [not x.sharding.is_fully_replicated for x in jax.tree.leaves(state.params)]
        assert any(split) == (kind != "data")
        assert len(state.step.devices()) == 4
        for part in ("params", "buffers", "opt_state"):
            assert_close(vector(getattr(state, part)), vector(getattr(expected, part)), 1e-4)
        assert history["loss"] == pytest.approx(record["loss"], rel=1e-4)


def test_fully_sharded_state_takes_a_quarter_and_is_never_whole():
    model, adam = fnn.models.MLP([256, 256, 256, 10]), optax.adam(1e-3)
    create = functools.partial(fnn.TrainState.create, model, adam)
    state = create(KEY, placement=parallel.fully_sharded("cpu"))
    leaves = jax.tree.leaves((state.params, state.opt_state))
    own, whole = sum(x.addressable_data(0).nbytes for x in leaves), sum(x.nbytes for x in leaves)
    assert own / whole == pytest.approx(0.25, abs=0.001)
    assert_close(state.params, model.init(KEY), 1e-6)

    shardings = parallel.fully_sharded("cpu").shardings(state)
    key = jax.device_put(KEY, shardings.key)
    program = jax.jit(create, out_shardings=shardings).lower(key).compile().as_text()
    assert "[256,64]" in program
    assert not re.search(r"\[(256,256|65536)\]", program)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (fnn.models.LeNet(), (28, 28, 1)),
        (nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.GlobalAvgPool()), (8, 8, 64)),
    ],
    ids=["narrow", "wide"],
)
@pytest.mark.parametrize("placed", [True, False])
def test_the_tuned_lowerings_keep_the_batch_sharded(model, shape, placed):
    placement = parallel.data_parallel("cpu")
    state = jax.eval_shape(lambda: fnn.TrainState.create(model, SGD, KEY))
    batch = normal(64, *shape), np.arange(64) % 10
    batch = placement.put_batch(batch) if placed else batch
    step = jax.jit(fnn.make_step(model, CLASSIFICATION, SGD, placement=placement))
    program = step.lower(state, batch).compile().as_text()
    collectives = re.findall(r" (all-[a-z-]+?|collective-permute)(?:-start)?\(", program)
    assert {*collectives} == {"all-reduce"}


@pytest.mark.thorough
def test_a_hand_written_loop_compiles_once_for_each_shape_and_equals_fit():
    placement, model, data = parallel.fully_sharded("cpu"), stateful_net(), Batches(blobs(), 8)
    state = fnn.TrainState.create(model, SGD, KEY, placement=placement)
    step = jax.jit(fnn.make_step(model, CLASSIFICATION, SGD, placement=placement, microbatches=1))
    with compilations() as names:
        for batch in [*data.epoch(0, placement=placement), *map(placement.put_batch, data)]:
            state, _ = step(state, batch)
    assert names.count("jit(step)") == 2
    assert_close(vector(state.params), vector(small(data, epochs=2)[0].params), 1e-4)


@pytest.mark.parametrize("wrap", [lambda data: data, list], ids=["resident", "streamed"])
def test_evaluation_counts_each_example_of_uneven_batches_once(wrap):
    def objective(model, batch):
        return {"loss": model(batch)}

    values = 2.0 ** np.arange(13)
    data, placement = wrap(Batches(values, 6)), parallel.data_parallel("cpu")
    measured = fnn.evaluate(nn.Identity(), objective, ({}, {}), data, placement=placement)
    assert measured == {"loss": values.mean()}


@pytest.mark.thorough
def test_a_checkpoint_resumes_under_any_other_placement(tmp_path):
    first, _ = small(max_steps=3, placement=parallel.fully_sharded("cpu"), checkpoints=tmp_path)
    assert_identical(fnn.Checkpoints(tmp_path).restore()["params"], first.params)
    small(max_steps=5, placement=parallel.fully_sharded("cpu:2,3"), checkpoints=tmp_path)
    state, _ = small(max_steps=9, checkpoints=tmp_path)
    assert_close(vector(state.params), vector(small(max_steps=9)[0].params), 1e-4)


def test_divergence_is_explained_under_a_placement():
    x, y = blobs()
    x[19, 1] = np.inf
    with pytest.raises(fnn.Diverged, match=r"step 2: .*holds inf at \[3, 1\]"):
        small(Batches((x, y), 8), placement=parallel.fully_sharded("cpu"))


def with_rule(selector, spec):
    return lambda: small(placement=parallel.tensor_parallel({selector: spec}, "cpu"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: parallel.one_device("cpu:7"), "numbered 0 to 3"),
        (lambda: parallel.one_device("cpu:0,1"), "one device"),
        (lambda: parallel.data_parallel("cpu:0,0"), "distinct"),
        (lambda: parallel.tensor_parallel({}, "cpu", size=3), "must divide"),
        (with_rule("out/wieght", P("model")), "Did you mean 'out/weight'"),
        (with_rule("out/weight", P(None, "model")), r"cannot split out/weight, of shape \(8, 3\)"),
        (with_rule("out", P("modle")), "must be a jax.P over"),
        (lambda: small(placement="gpu"), "expected a placement"),
    ],
)
def test_a_placement_that_cannot_be_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_absent_accelerator_is_an_error():
    absent = "tpu" if jax.default_backend() == "gpu" else "gpu"
    for make in (parallel.one_device, parallel.data_parallel, parallel.fully_sharded):
        with pytest.raises(ValueError, match=f"there is no '{absent}' device"):
            make(absent)


def test_no_way_onto_the_devices_wraps_an_integer_around():
    placement, ids = parallel.one_device(), np.array([7, 2**40])
    for put in placement.put, placement.put_share, lambda x: placement.put_batch(x, [1]):
        with pytest.raises(fnn.ArgumentError, match="beyond int32"):
            put({"ids": ids})
    assert placement.put_batch(ids, [0]).tolist() == [7]
