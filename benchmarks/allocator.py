"""The time of a step in `fit` with glibc's default allocator, over that with a tuned one."""

import os
import statistics
import subprocess
import sys
import time

import numpy as np

from benchmarks.workloads import TUNED_ALLOCATOR, WORKLOADS

# The batches of an epoch.
BATCHES = {"cnn": 200, "resnet": 20, "separable": 20, "gpt": 6, "resnet18": 3}


def seconds_for_a_step(name: str) -> float:
    import fnn
    from benchmarks.contestants import fnn_models, optax_recipe

    workload, ends = WORKLOADS[name], []
    count = BATCHES[name] * workload.shape[0]
    rows = tuple(np.resize(array, (count, *array.shape[2:])) for array in workload.data())
    fnn.fit(
        fnn_models.MODELS[name](),
        fnn.supervised(fnn.losses.cross_entropy),
        optax_recipe.optimizer(workload),
        fnn.data.Batches(rows, workload.shape[0], shuffle=True),
        epochs=5,
        callbacks=[lambda run: ends.append(time.perf_counter())],
        progress=False,
    )
    # The first call of a callback is followed by a second trace.
    return statistics.median(np.diff(ends[1:])) / BATCHES[name]


if sys.argv[1:2] == ["--worker"]:
    print(seconds_for_a_step(sys.argv[2]))
else:
    for name in sys.argv[1:] or BATCHES:
        command = sys.executable, "-m", "benchmarks.allocator", "--worker", name
        default, tuned = (
            float(subprocess.check_output(command, env=os.environ | settings))
            for settings in ({}, TUNED_ALLOCATOR)
        )
        print(f"{WORKLOADS[name].title}: {1e3 * default:.3g} ms, {default / tuned:.2f} times")
