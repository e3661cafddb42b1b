"""Runs the tests and the benchmark in parts, and writes a report. The next call goes on."""

import argparse
import math
import signal
import sys
import time
from pathlib import Path

from benchmarks.gpu_check import machine, report
from benchmarks.gpu_check.check import LIMIT, check
from benchmarks.gpu_check.parts import plan

began, names = time.monotonic(), [part.name for part in plan(True, 1, 1, [])]
parser = argparse.ArgumentParser(
    prog="python -m benchmarks.gpu_check", description=__doc__, epilog=f"Parts: {' '.join(names)}"
)
parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="the output folder")
parser.add_argument("--parts", nargs="+", choices=names, default=[], metavar="PART", help="only")
parser.add_argument("--minutes", type=float, default=math.inf, help="stop this call by then")
parser.add_argument("--again", action="store_true", help="drop these parts' results, and run them")
parser.add_argument("--mix", action="store_true", help="keep results of other code, and mark them")
parser.add_argument("--limit", type=float, default=LIMIT, help="seconds for each part")
parser.add_argument("--jobs", type=int, default=min(machine.cores(), 16), help="for the tests")
parser.add_argument("--rounds", type=int, default=7, help="of the benchmark")
parser.add_argument("--without", nargs="+", default=[], help="libraries or variants to leave out")
options = parser.parse_args()
if min(options.minutes, options.limit, options.jobs, options.rounds) <= 0:
    parser.error("--minutes, --limit, --jobs and --rounds must be above 0")

# A part has a process group of its own, which these do not reach. Unwinding ends it.
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda number, _: sys.exit(128 + number))
here = machine.describe()
print(report.device(here).strip("*"), flush=True)
status = check(
    plan(machine.on_gpu(here), options.jobs, options.rounds, options.without),
    here,
    options.out,
    only=options.parts,
    again=options.again,
    mix=options.mix,
    limit=options.limit,
    deadline=began + 60 * options.minutes,
)
sys.exit(status)
