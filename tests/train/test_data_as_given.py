"""The loop sees the user's batches: across calls, through subclasses, and after a resume."""

import collections
import dataclasses
import enum
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn import nn
from fnn.data import Batches
from fnn.store import values
from tests.train.toys import ONES, add, climb, digits, fit, iterate, line, weight

FOUR = [np.array([n]) for n in (1, 2, 3, 4)]


class Restarting:
    def __iter__(self):
        return iter(FOUR)


class Measured(Restarting):
    def __len__(self):
        return 4


class OwnIterator:
    def __iter__(self):
        self.left = [*FOUR]
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(0)


class KeepsItsPlace:
    def __init__(self):
        self.batches = itertools.cycle(FOUR)

    def __iter__(self):
        return (batch for batch in self.batches)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Batches(np.arange(1, 5), 1),
        lambda: FOUR,
        lambda: itertools.cycle(FOUR),
        Restarting,
        Measured,
        OwnIterator,
        KeepsItsPlace,
    ],
)
@pytest.mark.parametrize("calls", [[1] * 9, [3, 3, 3], [4, 4, 1]])
def test_short_calls_see_what_one_long_call_sees(make, calls):
    data, number = make(), 0
    for steps in calls:
        number, history = iterate(digits, number, data, max_steps=steps)
    assert (number, history[-1]["step"]) == (123412341, 9)


class Visits(fnn.Module):
    def __init__(self):
        self.counts = fnn.param((20,), fnn.init.Constant())

    def __call__(self, rows):
        return self.counts[rows]


def test_steps_go_on_within_a_shuffle_and_epochs_are_whole_passes(tmp_path):
    job = Visits(), climb, optax.sgd(4.0), Batches(np.arange(20), 4, shuffle=True)
    state = None
    for steps in 1, 2, 2:
        state, _ = fit(*job, max_steps=steps, epochs=50, state=state)
        fnn.save(tmp_path / "state", state)
        state = fnn.load(tmp_path / "state", like=state)
    assert state.params["counts"].tolist() == [1] * 20
    before, _ = fit(*job, max_steps=2)
    after, history = fit(*job, epochs=1, max_steps=99, state=before)
    assert (after.params["counts"] - before.params["counts"]).tolist() == [1] * 20
    assert history["step"] == [7]


def test_two_calls_from_one_state_agree():
    start, _ = iterate(digits, 0, Restarting(), max_steps=2)
    assert [iterate(digits, start, Restarting(), max_steps=3)[0] for _ in "ab"] == [12341] * 2


def test_a_place_that_cannot_be_found_again_is_warned_of():
    class Reshuffling(Measured):
        shifts = itertools.count()

        def __iter__(self):
            return iter(np.roll(FOUR, next(self.shifts), 0))

    state, _ = iterate(digits, 0, Reshuffling(), max_steps=2)
    with pytest.warns(UserWarning, match="stopped 2 batches into a pass"):
        iterate(digits, state, Reshuffling(), max_steps=1)
    with pytest.warns(UserWarning, match="at step 7, but its place in this data is not known"):
        iterate(lambda state, _: (state, {}), {"step": 7}, Restarting(), max_steps=1)


class Doubling(Batches):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class DoublingEpochs(Batches):
    def epoch(self, number, **options):
        return (2 * batch for batch in super().epoch(number, **options))


@pytest.mark.parametrize("kind", [Doubling, DoublingEpochs])
def test_a_subclass_of_batches_is_honoured_and_resumes(kind, tmp_path):
    def make():
        return kind(np.arange(1, 5), 1, shuffle=True)

    data = make()
    expected = int("".join(str(batch[0]) for _ in range(2) for batch in data))
    iterate(digits, 0, make(), max_steps=5, checkpoints=tmp_path)
    assert iterate(digits, 0, make(), epochs=2, checkpoints=tmp_path)[0] == expected
    assert fnn.evaluate(nn.Identity(), lambda _, x: {"loss": x}, ({}, {}), make()) == {"loss": 5}


def test_arrays_that_a_callback_changes_are_used_from_the_next_epoch():
    data = Batches(np.ones(4, "f4"), 2)

    def relabel(run):
        data.arrays *= 10

    assert iterate(add, 0.0, data, epochs=3, callbacks=[relabel])[0] == 444


def test_entries_that_only_some_batches_have_keep_their_names():
    def objective(model, batch):
        return {"loss": model(batch["x"]), **{k: batch[k] for k in "ab" if k in batch}}

    a, b = {"x": ONES, "a": ONES}, {"x": ONES, "b": 3 * ONES}
    state, history = fit(line(), objective, optax.sgd(0), [a, b] * 10 + [b] * 20, validate_every=20)
    assert (history["a"], history["b"]) == ([1], [3, 3])
    assert len(history.plot().axes) == 3
    assert fnn.evaluate(line(), objective, state, [a] + [b] * 40) == {"loss": 0, "a": 1, "b": 3}


@pytest.mark.parametrize("name", ["edges", "z_edges"])
def test_the_weight_of_a_scalar_does_not_depend_on_the_names_of_keys(name):
    def mean(batches, pick):
        return fnn.evaluate(nn.Identity(), lambda _, b: {"loss": pick(b).mean()}, ({}, {}), batches)

    sizes = [(90, 1, 1.0), (10, 9, 0.0)]
    graphs = [{name: np.zeros((edges, 2)), "y": np.full(n, y)} for edges, n, y in sizes]
    with pytest.warns(UserWarning, match="'loss' is a scalar, and the arrays of a batch differ"):
        assert mean(graphs, lambda graph: graph["y"]) == {"loss": 0.1}
    assert mean([(graph, graph["y"]) for graph in graphs], lambda pair: pair[1]) == {"loss": 0.1}
    assert mean(graphs[:1] * 2, lambda graph: graph["y"]) == {"loss": 1}


Place = collections.namedtuple("Place", "shard row")
Phase = enum.Enum("Phase", "WARM HOT")


@dataclasses.dataclass(frozen=True)
class Progress:
    phase: Phase
    seen: frozenset


def odd_state(n):
    return {
        n: (n, [1.0, None, True, "é\ud800", b"\xff"], 2**80, float("-inf")),
        (1, "a"): {3, n},
        "random": random.Random(n).getstate()[1][:3],
        "numpy": (
            np.arange(n, dtype=">u2").reshape(-1, 1),
            np.float64(n),
            np.zeros(n, jnp.bfloat16),
        ),
        "jax": (jnp.int32(n), jax.random.key(n)),
        "classes": [Place(n, 2), Progress([*Phase][n % 2], frozenset([n]))],
        "kinds": [collections.OrderedDict(z=n, a=1), collections.defaultdict(int, k=n)],
        "more": [collections.Counter("aab"), collections.deque([n], 5), {"class": 1}],
    }


def test_a_loader_gets_back_exactly_the_state_that_it_gave(tmp_path):
    class Counting:
        count, given = 0, None

        def get_state(self):
            return {"count": self.count, 0: odd_state(self.count)}

        def set_state(self, state):
            self.count, self.given = state["count"], state[0]

        def __iter__(self):
            while True:
                self.count += 1
                yield np.full((1, 1), self.count, "f4")

    for steps in 5, 10:
        data = Counting()
        state, _ = fit(line(), climb, optax.sgd(1.0), data, max_steps=steps, checkpoints=tmp_path)
    assert weight(state) == 55
    assert repr(data.given) == repr(odd_state(5))


def test_a_class_that_cannot_be_rebuilt_is_warned_of_and_a_huge_value_refused():
    with pytest.warns(UserWarning, match="held a Place, which comes back as a tuple"):
        assert values.loads(values.dumps(Place(1, 2), "it")) == (1, 2)
    with pytest.raises(ValueError, match="cannot save it: it takes more than 32 MiB"):
        values.dumps(bytes(2**25), "it")


class Numbered:
    """Its iterator's state tells it which pass it is in. Each batch is that number."""

    passes = 0

    def __len__(self):
        return 2

    def __iter__(self):
        self.passes += 1
        return NumberedPass(self)


class NumberedPass:
    def __init__(self, loader):
        self.loader, self.done = loader, 0

    def __next__(self):
        if self.done == 2:
            raise StopIteration
        self.done += 1
        return np.array([self.loader.passes])

    def get_state(self):
        return self.loader.passes, self.done

    def set_state(self, state):
        self.loader.passes, self.done = state


@pytest.mark.parametrize("stop", [1, 2, 3, 4])
def test_an_iterators_state_carries_over_the_end_of_a_pass(stop, tmp_path):
    iterate(digits, 0, Numbered(), max_steps=stop, checkpoints=tmp_path)
    assert iterate(digits, 0, Numbered(), max_steps=6, checkpoints=tmp_path)[0] == 112233
    state, _ = iterate(digits, 0, loader := Numbered(), max_steps=stop)
    assert iterate(digits, state, loader, max_steps=6 - stop)[0] == 112233


def test_a_loader_that_goes_back_to_its_first_order_is_named(tmp_path):
    class Turning:
        def __init__(self, turn):
            self.start, self.turn = 0, turn

        def __iter__(self):
            self.start += self.turn
            return iter(np.roll([[1], [2], [3]], self.start, 0))

    for epochs in 1, 2:
        state, _ = iterate(digits, 0, Turning(0), epochs=epochs, checkpoints=tmp_path / "fixed")
    assert state == 123123
    iterate(digits, 0, Turning(1), checkpoints=tmp_path / "turning")
    with pytest.warns(UserWarning, match="new order in each pass"):
        iterate(digits, 0, Turning(1), epochs=2, checkpoints=tmp_path / "turning")


def test_a_list_with_other_batches_is_named(tmp_path):
    iterate(digits, 0, [np.array([1])], checkpoints=tmp_path)
    with pytest.warns(UserWarning, match="first batch has changed"):
        iterate(digits, 0, [np.array([2])], epochs=2, checkpoints=tmp_path)


def test_an_endless_iterator_with_a_length_and_repeats_loses_no_batch():
    class Endless:
        values = iter([1, 2, 1, 4, 5, 6, 7])

        def __len__(self):
            return 2

        def __iter__(self):
            return self

        def __next__(self):
            return np.array([next(self.values)])

    state, loader = 0, Endless()
    for _ in range(3):
        state, _ = iterate(digits, state, loader, max_steps=2)
    assert state == 121456


def test_a_step_that_counts_twice_skips_no_batch():
    def twice(state, batch):
        return {"step": state["step"] + 2, "seen": digits(state["seen"], batch)[0]}, {}

    state = {"step": 0, "seen": 0}
    for _ in range(2):
        state, _ = iterate(twice, state, [*np.arange(1, 9)[:, None]], max_steps=2)
    assert state["seen"] == 1234
