"""Times fnn beside its peers, in turns, and prints a table for each workload."""

import argparse
import dataclasses
import json
from pathlib import Path

from benchmarks.race import race
from benchmarks.standings import standings
from benchmarks.workloads import WORKLOADS

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
parser.add_argument(
    "--dtype",
    choices=["float32", "bfloat16"],
    default="float32",
    help="of the computation; bfloat16 leaves out Equinox and Keras",
)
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
parser.add_argument("--cuda-graphs", action="store_true", help="add PyTorch with CUDA graphs")
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--seconds", type=float, default=0.3, help="the length of each turn")
parser.add_argument("--batches", type=int, default=0, help="lengthen each epoch to so many")
parser.add_argument("--fit-epochs", type=int, default=0, help="add fit, in calls of so many epochs")
parser.add_argument("--no-latency", dest="latency", action="store_false", help="time training only")
parser.add_argument("--keep-going", action="store_true", help="note a failed contestant, and go on")
parser.add_argument("--results", type=Path, help="a file that gets a line of JSON for each table")
options = parser.parse_args()
for name in options.workloads:
    workload = WORKLOADS[name].lengthened(options.batches)
    workload = dataclasses.replace(workload, dtype=options.dtype, fit_epochs=options.fit_epochs)
    result = race(name, workload, options)
    print(f"\n{standings(result)}", flush=True)
    if options.results:
        with options.results.open("a") as file:
            print(json.dumps(dataclasses.asdict(result) | {"table": standings(result)}), file=file)
