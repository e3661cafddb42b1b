"""How data reaches the step: in blocks, from files, and from loaders of the user's own."""

import sys
import types

import jax
import numpy as np
import optax
import pytest

import fnn
from fnn.data import Batches
from fnn.train.feeding import blocks
from tests.support import (
    CLASSIFICATION,
    assert_close,
    assert_identical,
    blobs,
    compilations,
    python,
    stateful_net,
)

X, Y = blobs(48)
SGD = optax.sgd(0.1)


def fit(data, **options):
    return fnn.fit(stateful_net(), CLASSIFICATION, SGD, data, progress=False, **options)


def assert_resumes_exactly(make, folder, stops=(2, 6, 9)):
    for stop in stops:
        fit(make(), max_steps=stop, checkpoints=folder)
    (state, history), whole = fit(make(), epochs=3, checkpoints=folder), fit(make(), epochs=3)
    assert_identical(state, whole[0])
    assert history == whole[1]


@pytest.mark.thorough
@pytest.mark.parametrize("mapped", [False, True])
def test_large_and_mapped_arrays_go_in_blocks_to_the_same_result(mapped, tmp_path, monkeypatch):
    def make(x, shuffle=True):
        return Batches((x, Y), 5, shuffle=shuffle, on_device=None if mapped else False)

    expected = fit(Batches((X, Y), 5, shuffle=True), epochs=3, validation=Batches((X, Y), 5))
    np.save(tmp_path / "x.npy", X)
    x = np.load(tmp_path / "x.npy", mmap_mode="r") if mapped else X
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 500)  # 4 of the 9 full batches
    jax.clear_caches()
    with compilations() as names:
        state, history = fit(make(x), epochs=3, validation=make(x, False))
    assert names.count("jit(_many)") == 2  # once to train and once to validate
    assert_close((state.params, [*history]), (expected[0].params, [*expected[1]]), 1e-4)
    assert_resumes_exactly(lambda: make(x), tmp_path / "run")


@pytest.mark.parametrize(
    ("stats", "on_device", "is_whole"),
    [
        ({"bytes_limit": 2**36, "bytes_in_use": 2**36 - 4 * X.nbytes}, None, True),
        ({"bytes_limit": 2**36, "bytes_in_use": 2**36 - 3 * X.nbytes}, None, False),
        ({"bytes_limit": 2**36, "bytes_in_use": 2**36}, True, True),
        ({"bytes_limit": 2**36, "bytes_in_use": 0}, False, False),
        (None, None, True),
    ],
)
def test_data_stays_on_the_device_only_within_its_free_memory(
    stats, on_device, is_whole, monkeypatch
):
    device = types.SimpleNamespace(memory_stats=lambda: stats)
    monkeypatch.setattr(blocks, "default_device", lambda: device)
    assert blocks.Blocks(Batches(X, 5, on_device=on_device), None, True).is_whole == is_whole


def test_rows_of_a_mapped_file_are_kept_on_the_device_on_request(tmp_path):
    np.save(tmp_path / "x.npy", X)
    mapped = fnn.data.split((np.load(tmp_path / "x.npy", mmap_mode="r"), Y), 0.25)[0]
    got = fit(Batches(mapped, 6, shuffle=True, on_device=True))
    assert_close(
        got[0].params, fit(Batches(fnn.data.split((X, Y), 0.25)[0], 6, shuffle=True))[0].params
    )


PRIVATE_MEMORY = """
import re, sys, numpy as np, optax, fnn
x = np.lib.format.open_memmap("x.npy", "w+", np.float32, (int(sys.argv[1]), 1024))
peaks = []
def note(run):
    peaks.append(int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]))
data = fnn.data.Batches(fnn.data.split((x, x[:, 0]), 0.1)[0], 100, shuffle=True, drop_last=True)
objective, watch = fnn.supervised(fnn.losses.squared_error), [fnn.Every(20, note)]
fnn.fit(fnn.nn.Linear(1024, 1), objective, optax.sgd(0.1), data, max_steps=1800, callbacks=watch)
print(np.median(peaks) / 1024)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_times_the_mapped_data_takes_no_more_private_memory(tmp_path):
    small, large = (
        float(python("-c", PRIVATE_MEMORY, rows, cwd=tmp_path).stdout) for rows in (20_000, 200_000)
    )
    assert large - small < 40  # MiB, which is the allocator's noise; the data grows by 703


class Reshuffling:
    """Keeps its own generator from epoch to epoch, so skipping batches would not resume it."""

    def __init__(self):
        self.random, self.left = np.random.default_rng(0), None

    def __iter__(self):
        if self.left is None:
            self.left = self.random.permutation(48).reshape(6, 8).tolist()
        while self.left:
            rows = self.left.pop()
            yield X[rows], Y[rows]
        self.left = None

    def get_state(self):
        return {"random": self.random.bit_generator.state, "left": self.left}

    def set_state(self, state):
        self.random.bit_generator.state, self.left = state["random"], state["left"]


class Sized(Reshuffling):
    length = 6

    def __len__(self):
        return self.length


@pytest.mark.parametrize("make", [Reshuffling, Sized])
def test_a_loader_with_a_state_resumes_exactly(make, tmp_path):
    assert_resumes_exactly(make, tmp_path)


def test_a_length_that_is_too_short_loses_no_batch():
    data = Sized()
    data.length = 4
    assert fit(data, epochs=2)[1]["step"] == [6, 12]


def test_a_state_that_would_need_pickle_is_refused_at_once(tmp_path):
    data = Reshuffling()
    data.get_state = lambda: data.random
    with pytest.raises(ValueError, match="cannot save the data's state: it holds a Generator"):
        fit(data, checkpoints=tmp_path)


def test_resuming_without_a_state_warns_and_with_other_data_raises(tmp_path):
    data = [*Batches((X, Y), 8)]
    fit(iter(data), max_steps=2, checkpoints=tmp_path)
    with pytest.raises(ValueError, match="length was None, and now is 6"):
        fit(data, checkpoints=tmp_path)
    with pytest.warns(UserWarning, match="skipping 2 batches"):
        assert_identical(fit(iter(data), checkpoints=tmp_path)[0], fit(data)[0])


def test_grain_resumes_exactly(tmp_path):
    grain = pytest.importorskip("grain")
    examples = [*zip(X, Y, strict=True)]

    def dataset():
        threads = grain.ReadOptions(num_threads=0)
        return grain.MapDataset.source(examples).shuffle(0).batch(8).to_iter_dataset(threads)

    def loader():
        return grain.load(examples, num_epochs=1, shuffle=True, seed=0, batch_size=8)

    assert_resumes_exactly(dataset, tmp_path / "dataset")
    assert_resumes_exactly(loader, tmp_path / "loader")


def test_a_pytorch_loader_trains_like_its_arrays():
    torch = pytest.importorskip("torch")
    data = torch.utils.data

    class Streaming(data.IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    expected = fit([*Batches((X, Y), 8)], epochs=2)[0]
    for dataset in (data.TensorDataset(*map(torch.tensor, (X, Y))), Streaming()):
        assert_identical(fit(data.DataLoader(dataset, 8), epochs=2)[0], expected)
    placed = fit(data.DataLoader(dataset, 8), epochs=2, placement=fnn.parallel.one_device())[0]
    assert_close(jax.device_get(placed.params), expected.params, 1e-4)
