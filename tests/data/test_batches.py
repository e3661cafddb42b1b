import jax.numpy as jnp
import numpy as np
import pytest

from fnn.data import Batches


@pytest.mark.parametrize("seed", range(10))
def test_an_epoch_holds_each_example_once_with_its_label(seed):
    count, size = np.random.default_rng(seed).integers(1, 40, 2)
    data = Batches({"x": np.arange(count), "y": -np.arange(count)}, size, shuffle=seed % 2)
    batches = list(data)
    assert len(batches) == len(data) == -(-count // size)
    x, y = (np.concatenate([batch[name] for batch in batches]) for name in "xy")
    assert (sorted(x), list(y)) == (list(range(count)), list(-x))


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def orders(seed):
        data = Batches(np.arange(30), 30, shuffle=True, seed=seed)
        return [tuple(batch) for _ in range(2) for batch in data]

    assert orders(0) == orders(0)
    assert len({*orders(0), *orders(1)}) == 4
    assert tuple(next(Batches(np.arange(30), 30, shuffle=True).epoch(1))) == orders(0)[1]


def test_drop_last_and_lists_of_numbers():
    data = Batches(([[1, 2], [3, 4], [5, 6]], jnp.arange(3)), 2, drop_last=True)
    assert [(x.tolist(), y.tolist()) for x, y in data] == [([[1, 2], [3, 4]], [0, 1])]


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((np.ones(5), np.ones(4)), {}, "equally long.*'0': 5, '1': 4"),
        ((np.ones((0, 3)), np.ones(0)), {}, "empty"),
        ((), {}, "empty"),
        (np.ones(1), {"drop_last": True}, "drop_last needs 2"),
        ((np.ones(2), np.array(["cat", "dog"])), {}, r"arrays\[1\] must be numbers"),
        ((np.ones(2), 3), {}, "a row for each example"),
        (np.array([2**40]), {}, "beyond int32"),
    ],
)
def test_unusable_data_raises_at_once(arrays, options, message):
    with pytest.raises(ValueError, match=message):
        Batches(arrays, 2, **options)
