"""Times fnn beside its peers, in turns, and prints a table for each workload."""

import argparse
import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np

from benchmarks.workloads import TUNED_ALLOCATOR, WORKLOADS

ENVIRONMENT = {"KERAS_BACKEND": "jax", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
CONTESTANTS = [
    *(("fnn", variant) for variant in ("step", "by-hand", "scan", "fit")),
    *(("torch", variant) for variant in ("eager", "compile")),
    *(
        (library, variant)
        for library in ("flax", "equinox", "keras")
        for variant in ("jit", "scan")
    ),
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

    def ask(self, action: str, argument: float | str) -> float:
        time.sleep(0.05)  # until the previous contestant's threads have stopped spinning
        print(json.dumps([action, argument]), file=self.process.stdin, flush=True)
        return self._reply()

    def close(self) -> None:
        self.process.communicate()

    def _reply(self) -> Any:
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{self.name} failed. Install it, or leave it out with --without.")
        return json.loads(line)


def in_turns(workers: list[Worker], action: str, rounds: int, seconds: float) -> np.ndarray:
    """Seconds for each `(round, worker)`, after a round that warms up."""
    return np.array([[w.ask(action, seconds) for w in workers] for _ in range(rounds + 1)])[1:]


def same_loss(workers: dict[str, Worker]) -> str:
    if not {"fnn step", "torch eager"} <= workers.keys():
        return ""
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = (
            workers[n].ask("share_weights", f"{folder}/w.npz") for n in ("fnn step", "torch eager")
        )
    if not math.isclose(ours, theirs, rel_tol=1e-3, abs_tol=1e-5):
        sys.exit(f"from the same weights, fnn's loss is {ours} and PyTorch's {theirs}")
    return f" From the same weights, fnn's loss is {ours:.6g} and PyTorch's {theirs:.6g}."


def race(name: str, options: argparse.Namespace) -> None:
    workload, named = WORKLOADS[name], {}
    with contextlib.ExitStack() as stack:
        for library, variant in CONTESTANTS:
            # A call of fit traces its step, which only a long run repays.
            short_fit = variant == "fit" and not workload.shuffles
            if not short_fit and not {library, variant} & {*options.without}:
                worker = Worker(
                    dict(options.python).get(library, sys.executable), library, variant, name
                )
                named[worker.name] = stack.enter_context(contextlib.closing(worker))
        if options.also:
            worker = Worker(options.also, "fnn", "step", name)
            named["fnn also"] = stack.enter_context(contextlib.closing(worker))
        workers, check = list(named.values()), same_loss(named)
        steps = in_turns(workers, "train", options.rounds, options.seconds)
        latencies = np.median(in_turns(workers, "infer", 3, options.seconds / 4), 0)
        rate = 1 / in_turns(workers[:1], "multiply", 3, options.seconds).min()
    baseline = "fnn fit" if name == "regression" and "fnn fit" in named else workers[0].name
    ratios = np.percentile(steps / steps[:, [[*named].index(baseline)]], [50, 25, 75], axis=0).T

    print(f"\n{workload.title}, batch {workload.shape[0]}.", end=" ")
    print(f"A matrix product runs at {rate / 1e9:.0f} GFLOP/s.{check}\n")
    columns = ["Contestant", "Version", "Step, ms", f"Over {baseline} (quartiles)", "Of that rate"]
    columns += ["Latency, ms", "First step, s", "Peak, MB"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for worker, step, ratio, latency in zip(
        workers, np.median(steps, 0), ratios, latencies, strict=True
    ):
        cells = [worker.name, worker.start["version"], f"{1e3 * step:.3g}"]
        cells += ["{:.2f} ({:.2f} to {:.2f})".format(*ratio), f"{workload.flops / step / rate:.0%}"]
        cells += [
            f"{1e3 * latency:.3g}",
            f"{worker.start['first']:.1f}",
            f"{worker.start['memory'] / 1e6:.0f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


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
parser.add_argument("--also", metavar="PATH", help="a second interpreter for fnn, with another JAX")
parser.add_argument("--default-allocator", action="store_true", help="as users have it")
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--seconds", type=float, default=0.3, help="the length of each turn")
arguments = parser.parse_args()
if not arguments.default_allocator:
    ENVIRONMENT |= TUNED_ALLOCATOR
for workload in arguments.workloads:
    race(workload, arguments)
