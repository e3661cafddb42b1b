"""Where a training step's time goes, and how near each operation is to the machine's limits."""

import argparse
import collections
import dataclasses
import itertools
import math
import re
import tempfile
import timeit
from pathlib import Path

import jax
import jax.numpy as jnp

import fnn
from benchmarks.contestants import fnn_models, optax_recipe
from benchmarks.workloads import WORKLOADS

CONVOLUTIONS = "convolution", "input_gradient", "weight_gradient"
XLA = "XLA's own operations"


@dataclasses.dataclass
class Work:
    kind: str
    flops: float = 0  # by the direct count
    traffic: float = 0  # in bytes: each operand is read once, and the result written once


def work_of(program: str) -> dict[str, Work]:
    """The work of each instruction in the text of a compiled program, whose arrays are float32."""
    shapes, found = {}, {}
    bodies = dict(re.findall(r"^%(\S+) (.*?)^}", program, re.MULTILINE | re.DOTALL))
    pattern = r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)"
    for name, result, opcode, operands, rest in re.findall(pattern, program, re.MULTILINE):
        shapes[name] = [
            [*map(int, re.findall(r"\d+", s))] for s in re.findall(r"\[(.*?)\]", result)
        ]
        if opcode in ("while", "call"):
            continue
        arrays = [s for each in [*re.findall(r"%([^,]+)", operands), name] for s in shapes[each]]
        sizes = [*map(math.prod, arrays)]
        body = "".join(bodies[callee] for callee in re.findall(r"calls=%([^,\s]+)", rest))
        work = found[name] = Work(XLA, traffic=4 * sum(sizes))
        if kernel := re.search(r'kernel = "(\w+)"', rest):
            work.kind = kernel[1]
        if work.kind in CONVOLUTIONS:
            w, y = {"convolution": (1, 2), "input_gradient": (1, 0)}.get(work.kind, (2, 1))
            work.flops = 2 * sizes[w] * math.prod(arrays[y][:-1])
        elif "lhs_contracting_dims" in rest + body:
            work.flops = 2 * math.sqrt(math.prod(sizes))
    return found


def shares(trace: Path, work: dict[str, Work]) -> collections.Counter[str]:
    """Seconds for each kernel. Those that run at once share that time, and XLA has the rest."""
    changes, seen = [], set()
    for plane in jax.profiler.ProfileData.from_file(str(trace)).planes:
        for event in itertools.chain.from_iterable(line.events for line in plane.lines):
            if event.name in work:
                seen.add(event.name)
                kind = work[event.name].kind
                changes += [(event.start_ns, 1, kind), (event.end_ns, -1, kind)]
    seconds, running = collections.Counter(), collections.Counter()
    for (now, change, kind), (then, _, _) in itertools.pairwise(sorted(changes)):
        running[kind] += change
        sharing = +running or collections.Counter([XLA])
        for each, count in sharing.items():
            seconds[each] += (then - now) / 1e9 * count / sharing.total()
    for name in work.keys() - seen:  # such as parameters, which never run
        del work[name]
    return seconds


def limits() -> tuple[float, float]:
    """XLA's rate on one large product, and the bytes a second of one large addition."""
    matrix, vector = jnp.ones((2048, 2048)), jnp.ones(2**24)
    add = jax.jit(lambda x: jax.lax.fori_loop(0, 16, lambda i, x: x + i, x))
    product, addition = (
        min(timeit.repeat(lambda run=run: run().block_until_ready(), number=1, repeat=5))
        for run in (lambda: matrix @ matrix, lambda: add(vector))
    )
    return 2 * 2048**3 / product, 17 * 2 * vector.nbytes / addition


def report(name: str, steps: int) -> None:
    workload, model = WORKLOADS[name], fnn_models.MODELS[name]()
    optimizer, batch = optax_recipe.optimizer(workload), tuple(a[0] for a in workload.data())
    state = fnn.TrainState.create(model, optimizer, jax.random.key(0))
    step = fnn.make_step(model, fnn.supervised(fnn.losses.cross_entropy), optimizer)

    def train(state, batch):
        return jax.lax.fori_loop(0, steps, lambda _, state: step(state, batch)[0], state)

    train = jax.jit(train).lower(state, batch).compile()
    jax.block_until_ready(train(state, batch))
    work = work_of(train.as_text())
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(train(state, batch))
        seconds = shares(next(Path(folder).rglob("*.xplane.pb")), work)
    rate, bandwidth = limits()
    print(f"\n{workload.title}: {1e3 * seconds.total() / steps:.3g} ms a step.", end=" ")
    print(f"The limits are {rate / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s.\n")
    print("| Operation | Of the step | Of the product rate | Of the bandwidth |\n|---|---|---|---|")
    for kind, spent in seconds.most_common():
        flops = steps * sum(each.flops for each in work.values() if each.kind == kind)
        traffic = steps * sum(each.traffic for each in work.values() if each.kind == kind)
        cells = spent / seconds.total(), flops / spent / rate, traffic / spent / bandwidth
        print("|", " | ".join([kind, *(f"{cell:.0%}" if cell else "" for cell in cells)]), "|")


parser = argparse.ArgumentParser(prog="python -m benchmarks.operations", description=__doc__)
parser.add_argument("workloads", nargs="+", choices=[n for n in WORKLOADS if WORKLOADS[n].classes])
parser.add_argument("--steps", type=int, default=100)
arguments = parser.parse_args()
for each in arguments.workloads:
    report(each, arguments.steps)
