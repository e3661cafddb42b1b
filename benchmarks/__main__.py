"""Times fnn beside its peers, in turns, and prints a table for each workload."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time

import numpy as np

from benchmarks.workloads import WORKLOADS

# Left alone, glibc returns freed memory to the system and faults it in again at each step, which
# costs PyTorch 40% on the CNN. Every contestant gets an allocator that keeps it.
ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "KERAS_BACKEND": "jax",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
CONTESTANTS = [
    *(("fnn", variant) for variant in ("step", "scan", "fit")),
    *(("torch", variant) for variant in ("eager", "compile")),
    ("flax", "nnx"),
    ("equinox", "jit"),
    ("keras", "jax"),
]


class Worker:
    def __init__(self, python: str, library: str, variant: str, workload: str) -> None:
        self.name = f"{library} {variant}"
        self.process = subprocess.Popen(
            [python, "-m", "benchmarks.worker", library, variant, workload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | ENVIRONMENT,
            text=True,
        )
        self.start = self._reply()

    def ask(self, action: str, seconds: float) -> dict:
        time.sleep(0.05)  # until the previous contestant's threads have stopped spinning
        print(action, seconds, file=self.process.stdin, flush=True)
        return self._reply()

    def close(self) -> None:
        self.process.communicate()

    def _reply(self) -> dict:
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{self.name} failed. Install it, or leave it out with --without.")
        return json.loads(line)


def race(name: str, options: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        workers = []
        for library, variant in CONTESTANTS:
            if not {library, variant} & {*options.without}:
                python = dict(options.python).get(library, sys.executable)
                worker = Worker(python, library, variant, name)
                workers.append(stack.enter_context(contextlib.closing(worker)))
        rounds = [
            [w.ask("train", options.seconds) for w in workers] for _ in range(options.rounds + 1)
        ]
    times = np.array([[reply["time"] for reply in replies] for replies in rounds[1:]])
    baseline = [w.name for w in workers].index("fnn fit" if name == "regression" else "fnn step")
    ratios = np.percentile(times / times[:, [baseline]], [50, 25, 75], axis=0)

    print(f"\n{WORKLOADS[name].title}\n")
    print(f"| Contestant | Version | ms per step | Over {workers[baseline].name} (quartiles) |")
    print("|---|---|---|---|")
    for worker, ms, (ratio, low, high) in zip(
        workers, 1e3 * np.median(times, 0), ratios.T, strict=True
    ):
        version = worker.start["version"]
        print(f"| {worker.name} | {version} | {ms:.3g} | {ratio:.2f} ({low:.2f} to {high:.2f}) |")


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
parser.add_argument("--without", nargs="+", default=[], help="libraries or variants to leave out")
parser.add_argument(
    "--python",
    nargs="+",
    default=[],
    type=lambda text: text.split("=", 1),
    metavar="LIBRARY=PATH",
    help="run a library in another interpreter",
)
parser.add_argument("--rounds", type=int, default=15)
parser.add_argument("--seconds", type=float, default=0.3, help="the length of each turn")
arguments = parser.parse_args()
for workload in arguments.workloads:
    race(workload, arguments)
