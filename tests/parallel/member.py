"""One of two processes that `test_cluster.py` starts."""

import resource
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import fnn

fnn.parallel.initialize()

from tests.support import (  # noqa: E402
    CLASSIFICATION,
    assert_close,
    assert_identical,
    blobs,
    normal,
    stateful_net,
)

INDEX, SGD = jax.process_index(), optax.sgd(0.1)
both, alone = fnn.parallel.data_parallel(), fnn.parallel.one_device()
x, y = blobs(27)


def fit(data, placement=both, **options):
    return fnn.fit(
        stateful_net(), CLASSIFICATION, SGD, data, placement=placement, progress=False, **options
    )[0]


def assert_trains_like(data, whole):
    got, expected = fit(data), fit(whole, alone)
    assert_close((got.params, got.buffers), (expected.params, expected.buffers), 1e-4)


class Watched:
    shape, read = x.shape, set()

    def __getitem__(self, rows):
        self.read.update(rows.tolist())
        return x[rows]


both.put_batch(Watched(), [5, 6, 7, 8])
assert Watched.read == [{5, 6}, {7, 8}][INDEX]

assert_trains_like(*[fnn.data.Batches((x, y), 8, shuffle=True)] * 2)
whole = [*fnn.data.Batches((x, y), 8, drop_last=True)]
shares = [jax.tree.map(lambda a: np.split(a, 2)[INDEX], batch) for batch in whole]
assert_trains_like([*map(both.put_share, shares)], whole)
assert fit(whole, callbacks=[fnn.Every(2, lambda run: INDEX and run.stop())]).step == 2

for data, options, message in [
    (shares, {}, "differ in the first batch"),
    (whole[: 2 + INDEX], {}, "differ in the number"),
    (fnn.data.Batches((x, y), 8, shuffle=True, seed=INDEX), {}, "differ in data"),
    (whole, {"seed": INDEX}, "differ in the key"),
    (whole, {"placement": None}, "in a cluster, pass a placement"),
]:
    with pytest.raises(ValueError, match=message):
        fit(data, **options)


def failing_in_one():
    yield from whole
    if INDEX:
        raise OSError("unreadable")
    yield from whole


# An error in one process has both save, whether it comes from the loader or from a callback.
for folder, data, callback in [
    ("loader", failing_in_one(), lambda run: None),
    ("callback", whole * 2, lambda run: INDEX and Path("unreadable").read_text()),
]:
    options = {"checkpoints": f"{sys.argv[1]}/{folder}", "callbacks": [fnn.Every(3, callback)]}
    with pytest.raises((OSError, fnn.Error), match="unreadable") as caught:
        fit(data, **options)
    assert fnn.Checkpoints(options["checkpoints"]).steps() == [caught.value.state.step] == [3]

# A write that fails in either process raises in both, and leaves the earlier checkpoint whole.
tree = {"w": normal(64, 64)}
split, limits = fnn.parallel.fully_sharded().put(tree), resource.getrlimit(resource.RLIMIT_FSIZE)
with fnn.Checkpoints(sys.argv[1], max_to_keep=1) as checkpoints:
    checkpoints.save(split, step=1)
    for failing in (0, 1):
        if failing == INDEX:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        with pytest.raises(fnn.Error, match="too large"):
            checkpoints.save(split, step=2)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints.steps() == [1]
    assert_identical(checkpoints.restore(), tree)
