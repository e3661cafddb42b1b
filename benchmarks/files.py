"""Times a 200 MB state beside bare safetensors plus a checksum: `python -m benchmarks.files`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
import xxhash

import fnn

# Peak private memory above the start, in a process that holds nothing else. Linux only.
MEMORY = """
import re, sys, jax, fnn
def status(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1000
jax.numpy.ones(1).block_until_ready()
start = status("VmRSS")
state = fnn.load(sys.argv[1])
loaded = status("VmHWM")
fnn.save(sys.argv[1], state)
print(f"peak memory: {loaded - start:.0f} MB to load, {status('VmHWM') - loaded:.0f} more to save")
"""

rng = np.random.default_rng(0)
arrays = {f"layer{i}": rng.random((1000, 1000), np.float32) for i in range(50)}
state = jax.device_put(arrays)


def checksum(tensors):
    return [xxhash.xxh3_128_digest(array.data) for array in tensors.values()]


def bare_save(path, sync=False):
    checksum(arrays)
    safetensors.numpy.save_file(arrays, path)
    if sync:
        with path.open("rb") as file:
            os.fsync(file.fileno())


with tempfile.TemporaryDirectory(dir=".") as folder:
    bare, ours = Path(folder, "bare"), Path(folder, "ours")
    actions = {
        "bare save": lambda: bare_save(bare),
        "bare save, synced": lambda: bare_save(bare, sync=True),
        "fnn.save, synced": lambda: fnn.save(ours, state),
        "bare load": lambda: checksum(safetensors.numpy.load_file(bare)),
        "fnn.load": lambda: fnn.load(ours, like=state),
    }
    times = {name: [] for name in actions}
    for _ in range(9):
        for name, action in actions.items():
            os.sync()
            start = time.perf_counter()
            action()
            times[name].append(time.perf_counter() - start)
    for name, seconds in times.items():
        print(f"{name}: {1e3 * np.median(seconds):.0f} ms")
    subprocess.run([sys.executable, "-c", MEMORY, ours], check=True)
