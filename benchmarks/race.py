"""The contestants on one workload, timed in turns."""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np

from benchmarks.workloads import TUNED_ALLOCATOR, Workload

# Left alone, the first JAX process would take three quarters of a GPU's memory.
ENVIRONMENT = {"KERAS_BACKEND": "jax", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
CONTESTANTS = [
    *(("fnn", variant) for variant in ("step", "by-hand", "scan", "fit")),
    *(("torch", variant) for variant in ("eager", "compile", "graphs", "captured")),
    *(
        (library, variant)
        for library in ("flax", "equinox", "keras")
        for variant in ("jit", "scan")
    ),
]
# The relative and absolute difference that two losses may have. A GPU multiplies float32 as TF32,
# which keeps 10 bits of the fraction, and bfloat16 keeps 7.
TOLERANCES = {"float32": (1e-3, 1e-5), "tf32": (5e-3, 1e-4), "bfloat16": (3e-2, 2e-3)}


class Worker:
    """A contestant's process. Once it has a `failure`, it answers NaN."""

    def __init__(self, name: str, command: list[str], options: argparse.Namespace) -> None:
        self.name, self.failure, self._keep_going = name, "", options.keep_going
        self.facts: dict[str, Any] = {}
        allocator = {} if options.default_allocator else TUNED_ALLOCATOR
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | ENVIRONMENT | allocator,
            text=True,
        )

    def wait_for_imports(self) -> None:
        self.facts |= self._reply() or {}

    def start(self, device: str) -> None:
        if not self.failure and self.facts["device"] != device:
            self._fail(f"it has the {self.facts['device'].upper()}, and fnn the {device.upper()}")
        self.facts |= self._order("start", 0) or {}
        if not self.failure and self._keep_going:  # for the log of a run that is cut short
            print(f"{self.name} began in {self.facts['first']:.1f} s", file=sys.stderr)

    def ask(self, action: str, argument: float | str) -> float:
        reply = self._order(action, argument)
        return math.nan if self.failure else reply

    def close(self) -> None:
        self._process.communicate()

    def _order(self, action: str, argument: float | str) -> Any:
        if self.failure:
            return None
        time.sleep(0.05)  # until the previous contestant's threads have stopped spinning
        with contextlib.suppress(BrokenPipeError):  # the missing reply reports it
            print(json.dumps([action, argument]), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Any:
        if line := self._process.stdout.readline():
            reply, error = json.loads(line)
        else:
            reply, error = None, f"its process ended with status {self._process.wait()}"
        if error:
            self._fail(error)
        return reply

    def _fail(self, reason: str) -> None:
        if not self._keep_going:
            sys.exit(f"{self.name} failed ({reason}). Install it, or leave it out with --without.")
        self.failure = reason


@dataclasses.dataclass(frozen=True)
class Race:
    """What was measured. Each dictionary is by contestant."""

    workload: Workload
    device: str
    rate: float  # of a large matrix product, in FLOP/s
    losses: list[float]  # fnn's and PyTorch's from the same weights, if both ran
    facts: dict[str, dict[str, Any]]
    steps: dict[str, list[float]]  # seconds in each round
    latencies: dict[str, list[float]]
    failures: dict[str, str]


def race(name: str, workload: Workload, options: argparse.Namespace) -> Race:
    with contextlib.ExitStack() as stack:

        def enter(label: str, python: str, library: str, variant: str) -> Worker:
            settings = json.dumps(dataclasses.asdict(workload))
            command = [python, "-m", "benchmarks.worker", library, variant, name, settings]
            return stack.enter_context(contextlib.closing(Worker(label, command, options)))

        workers = [
            enter(" ".join(entry), dict(options.python).get(entry[0], sys.executable), *entry)
            for entry in entrants(workload, options)
        ]
        workers += [enter("fnn also", options.also, "fnn", "step")] if options.also else []
        # They import together, and compile alone: a GPU's libraries pick kernels by timing them.
        for worker in workers:
            worker.wait_for_imports()
        device = first_of_fnn(workers).facts["device"]
        for worker in workers:
            worker.start(device)
        losses = same_loss(workers, workload.dtype, device)
        steps = in_turns(workers, "train", options.rounds, options.seconds)
        latencies = in_turns(workers if options.latency else [], "infer", 3, options.seconds / 4)
        (products,) = in_turns([first_of_fnn(workers)], "multiply", 3, options.seconds).values()
    facts = {worker.name: worker.facts for worker in workers}
    failures = {worker.name: worker.failure for worker in workers if worker.failure}
    return Race(workload, device, 1 / min(products), losses, facts, steps, latencies, failures)


def entrants(workload: Workload, options: argparse.Namespace) -> list[tuple[str, str]]:
    without = {*options.without}
    if not (workload.shuffles or workload.fit_epochs):
        without.add("fit")  # a call traces its step, which only a long run repays
    if not options.cuda_graphs:
        without |= {"graphs", "captured"}
    if workload.dtype != "float32":
        without |= {"equinox", "keras"}  # their models here have no mixed precision
    return [entry for entry in CONTESTANTS if not without & {*entry}]


def first_of_fnn(workers: list[Worker]) -> Worker:
    for worker in workers:
        if worker.name.startswith("fnn") and not worker.failure:
            return worker
    sys.exit("fnn did not run, so there is nothing to compare with")


def in_turns(
    workers: list[Worker], action: str, rounds: int, seconds: float
) -> dict[str, list[float]]:
    """Each worker's seconds in each round, after one that warms up, unless it failed."""
    times = np.array([[w.ask(action, seconds) for w in workers] for _ in range(rounds + 1)])[1:]
    return {w.name: own.tolist() for w, own in zip(workers, times.T, strict=True) if not w.failure}


def same_loss(workers: list[Worker], dtype: str, device: str) -> list[float]:
    pair = [worker for worker in workers if worker.name in ("fnn step", "torch eager")]
    if len(pair) < 2:
        return []
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = (worker.ask("share_weights", f"{folder}/w.npz") for worker in pair)
    if any(worker.failure for worker in pair):
        return []
    relative, absolute = TOLERANCES["tf32" if dtype == "float32" and device != "cpu" else dtype]
    if not math.isclose(ours, theirs, rel_tol=relative, abs_tol=absolute):
        sys.exit(f"from the same weights, fnn's loss is {ours} and PyTorch's {theirs}")
    return [ours, theirs]
