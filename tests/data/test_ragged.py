import itertools

import jax
import numpy as np
import optax
import pytest

import fnn
from fnn.data import RaggedBatches
from tests.support import Custom, assert_identical
from tests.train.toys import add, fit, iterate


def texts(count, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, 9, length).tolist() for length in rng.geometric(0.08, count) - 1]


@pytest.mark.parametrize("seed", range(12))
def test_each_example_comes_once_whole_and_with_its_own_columns(seed):
    rng = np.random.default_rng(seed)
    count, size, shuffle = int(rng.integers(9, 60)), int(rng.integers(1, 9)), seed % 2 == 0
    words = texts(count, seed)
    frames = [np.ones((len(text) // 2, 2)) * i for i, text in enumerate(words)]
    data = RaggedBatches(
        {"x": (words, frames), "i": [*range(count)]}, size, shuffle=shuffle, fill=-1, buckets=3
    )
    seen, shapes = [], set()
    for batch in itertools.chain(data, data):
        (tokens, real), other = batch["x"]
        assert tokens.shape[1] == other.values.shape[1] in data.sizes
        assert (tokens.dtype.kind, {*tokens[~real]} <= {-1}) == ("i", True)
        for row, i in enumerate(batch["i"]):
            assert tokens[row][real[row]].tolist() == words[i]
            assert np.array_equal(other.values[row, : other.lengths[row]], frames[i])
        seen, shapes = [*seen, *batch["i"]], {*shapes, tokens.shape}
    first, second = seen[:count], seen[count:]
    assert sorted(first) == sorted(second) == [*range(count)]
    assert (first == second == sorted(first)) != shuffle
    assert (len(shapes) <= 4, len([*data])) == (True, len(data))


def test_the_chosen_sizes_give_the_least_padding_and_shuffled_batches_use_them():
    words = texts(400)
    lengths, data = np.array([*map(len, words)]), RaggedBatches(words, 4, shuffle=True, buckets=3)

    def cells(sizes):
        return np.array(sizes)[np.searchsorted(sizes, lengths)].sum()

    smaller = itertools.combinations(range(8, data.sizes[-1], 8), 2)
    assert cells(data.sizes) == min(cells([*sizes, data.sizes[-1]]) for sizes in smaller)
    assert sum(batch.values.size for batch in data) < 1.05 * cells(data.sizes)


def test_drop_last_has_no_preference_for_long_sequences():
    data = RaggedBatches([[1]] * 4 + [[1] * 20], 2, shuffle=True, drop_last=True)
    assert sum(20 in batch.lengths for _ in range(20) for batch in data) > 10


def test_a_run_resumes_exactly_and_refuses_other_data(tmp_path):
    model = Custom(
        lambda m, x: m.embed(x.values).sum(1, where=x.mask[..., None]), embed=fnn.nn.Embedding(9, 1)
    )
    words = texts(22)

    def run(words=words, buckets=2, **options):
        data = RaggedBatches((words, np.arange(22.0)), 4, shuffle=True, buckets=buckets)
        objective = fnn.supervised(fnn.losses.squared_error)
        return fit(model, objective, optax.adam(0.1), data, epochs=3, **options)

    run(max_steps=8, checkpoints=tmp_path)
    for other in {"buckets": 1}, {"words": [text[::-1] for text in words]}:
        with pytest.raises(fnn.ArgumentError, match="cannot resume"):
            run(checkpoints=tmp_path, **other)
    (state, history), whole = run(checkpoints=tmp_path), run()
    assert_identical(state, whole[0])
    assert history == whole[1]


def test_ever_new_shapes_get_a_warning_and_buckets_get_none():
    with pytest.warns(UserWarning, match="8 different shapes.*RaggedBatches") as caught:
        iterate(add, 0.0, [np.ones((2, length)) for length in range(1, 10)])
    assert len(caught) == 1
    data = RaggedBatches([np.ones(length) for length in range(1, 9)], 1, sizes=range(1, 9))
    assert iterate(lambda total, batch: add(total, batch.values), 0.0, data)[0] == 36


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ([[1, 2, 3]], {"sizes": [2]}, "example 0 has the length 3"),
        (([[1], [2]], [0]), {}, "equally long"),
        ([["a", "b"]], {}, "sequence of numbers"),
        ([[1], 2], {}, r"\[1\] must be a sequence"),
        ([np.ones((1, 2)), np.ones((1, 3))], {}, "first axis alone"),
        ([np.uint8([1])], {"fill": -1}, "cannot hold fill"),
        (jax.numpy.ones((2, 2)), {}, "no list of sequences"),
    ],
)
def test_bad_input_is_named(arrays, options, message):
    with pytest.raises(ValueError, match=message):
        RaggedBatches(arrays, 2, **options)


def test_split_keeps_sequences_with_their_labels():
    texts = [[n] * n for n in range(10)]
    for (part, labels), size in zip(
        fnn.data.split((texts, [*range(10)]), 0.2), [8, 2], strict=True
    ):
        assert (part, len(part)) == ([texts[n] for n in labels], size)
    for wrong in [texts, [*range(10)]], (texts, tuple(range(10))):
        with pytest.raises(fnn.ArgumentError, match="each is a list"):
            fnn.data.RaggedBatches(wrong, 2)
