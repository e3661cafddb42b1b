"""What fnn adds to `import optax`, and how `fit` grows with the data."""

import compileall
import statistics
import subprocess
import sys

import fnn

IMPORT = """
import time, optax
start = time.perf_counter()
import fnn
print(time.perf_counter() - start)
"""

FIT = """
import resource, time, numpy as np, optax, fnn
rng = np.random.default_rng(0)
x, y = rng.random(({count}, 784), np.float32), rng.integers(0, 10, {count}, np.int32)
data = fnn.data.Batches((x, y), 100, shuffle=True)
job = fnn.models.MLP([784, 256, 10]), fnn.supervised(fnn.losses.cross_entropy), optax.adam(1e-3)
fnn.fit(*job, data, max_steps=1, progress=False)
start = time.perf_counter()
fnn.fit(*job, data, progress=False)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(time.perf_counter() - start, peak, x.nbytes / 2**20)
"""


def measure(script: str, runs: int) -> list[float]:
    """The median of each number that `script` prints, over fresh processes."""
    rows = [subprocess.check_output([sys.executable, "-c", script]).split() for _ in range(runs)]
    return [statistics.median(map(float, column)) for column in zip(*rows, strict=True)]


compileall.compile_dir(fnn.__path__[0], quiet=1)  # as an installer does
print(f"import fnn takes {measure(IMPORT, 7)[0]:.3f} s after import optax")
for count in (30_000, 300_000):
    seconds, peak, data = measure(FIT.format(count=count), 3)
    print(f"{count:,} examples, {data:.0f} MiB: {seconds:.2f} s an epoch, {peak:.0f} MiB at peak")
