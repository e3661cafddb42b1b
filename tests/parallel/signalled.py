"""One of two processes that `test_cluster.py` starts. The second gets SIGTERM mid-exchange."""

import itertools
import signal
from unittest import mock

import jax
import numpy as np
from jax.experimental import multihost_utils

import fnn

fnn.parallel.initialize()

EXCHANGE, INDEX = multihost_utils.process_allgather, jax.process_index()
passed_on = []
signal.signal(signal.SIGTERM, lambda number, frame: passed_on.append(number))


def run_with_signal_in(exchange):
    """The step at which the run was interrupted, or -1, and the number of its exchanges."""
    numbers = itertools.count()

    def signalling(message):
        rows = EXCHANGE(message)
        if next(numbers) == exchange and INDEX:
            signal.raise_signal(signal.SIGTERM)
        return rows

    options = {"epochs": 2, "progress": False, "placement": fnn.parallel.data_parallel()}
    with mock.patch.object(multihost_utils, "process_allgather", signalling):
        try:
            fnn.iterate(lambda n, x: (n + 1, {"loss": x}), 0, [np.ones(2)] * 2, **options)
        except fnn.Interrupted as error:
            return int(error.state), next(numbers)
    return -1, next(numbers)


stops = set()
for exchange in range(run_with_signal_in(None)[1]):
    passed_on.clear()
    step, exchanges = run_with_signal_in(exchange)
    assert EXCHANGE(np.int32(step)).tolist() == [step, step]
    assert not INDEX or step >= 0 or passed_on or exchanges <= exchange, "the signal was lost"
    stops.add(step)
assert {0, 2, 4} <= stops
