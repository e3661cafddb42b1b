"""What F1 and AUC add to the CNN's step in `fit`."""

import statistics
import time

import numpy as np
import optax

import fnn

STEPS, ROUNDS = 100, 121

rng = np.random.default_rng(0)
labels = rng.integers(0, 10, 64 * STEPS, np.int32)
images = rng.random((10, 28, 28, 1), np.float32)[labels] / 8
images += rng.random(images.shape, np.float32)
data = fnn.data.Batches((images, labels), 64, shuffle=True)
model, optimizer = fnn.models.LeNet(), optax.adam(1e-3)
plain = fnn.supervised(fnn.losses.cross_entropy)
measured = fnn.supervised(fnn.losses.cross_entropy, f1=fnn.metrics.f1, auc=fnn.metrics.auc)


def seconds(objective: fnn.Objective, steps: int) -> float:
    start = time.perf_counter()
    fnn.fit(model, objective, optimizer, data, max_steps=steps, progress=False)
    return time.perf_counter() - start


def step_time(objective: fnn.Objective) -> float:
    """Less what a call takes to begin."""
    return (seconds(objective, STEPS) - seconds(objective, 1)) / (STEPS - 1)


step_time(plain), step_time(measured)  # these compile
times = [(step_time(plain), step_time(measured)) for _ in range(ROUNDS)]
low, median, high = statistics.quantiles(b / a for a, b in times)
print(f"the step takes {1e3 * statistics.median(a for a, _ in times):.2f} ms")
print(f"with F1 and AUC, {median:.3f} times as long (quartiles {low:.3f} to {high:.3f})")
