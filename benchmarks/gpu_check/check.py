"""Runs the parts that are left, and keeps the output folder up to date."""

import dataclasses
import math
import sys
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from benchmarks.gpu_check import records, report
from benchmarks.gpu_check.machine import Machine, differences
from benchmarks.gpu_check.parts import Part
from benchmarks.gpu_check.running import run

LIMIT = 450  # seconds for a part, which leaves half a minute of eight to start and to report


def check(
    parts: Sequence[Part],
    machine: Machine,
    folder: Path,
    *,
    only: Collection[str] = (),
    again: bool = False,
    mix: bool = False,
    limit: float = LIMIT,
    deadline: float = math.inf,
) -> int:
    """Returns the exit status, which covers earlier calls. `deadline` is on `time.monotonic`."""
    done = records.load(folder)
    chosen = [part for part in parts if not only or part.name in only]
    for part in chosen if again else ():
        done.pop(part.name, None)
    for name, record in done.items():
        if not mix and (changes := differences(record.machine, machine)):
            sys.exit(
                f"{folder} has a result of {name} from when {changes}. Give another --out, start "
                "over with --again, or keep it, marked as such, with --mix."
            )

    def publish() -> None:
        records.save(folder, done)
        records.write(folder / "log.txt", report.log(done))
        records.write(folder / "report.md", report.report(machine, [p.name for p in parts], done))

    publish()
    for part in chosen:
        if part.name in done and done[part.name].outcome != "unfinished":
            continue
        if (left := deadline - time.monotonic()) <= 0:
            break
        print(f"{part.name}: ", end="", flush=True)
        record = run(part, machine, min(limit, left))
        if record.outcome == "overran" and left < limit:
            record = dataclasses.replace(record, outcome="unfinished")
        print(f"{record.outcome} after {record.seconds:.0f} s", flush=True)
        done[part.name] = record
        publish()

    waiting = [p.name for p in parts if p.name not in done or done[p.name].outcome == "unfinished"]
    bad = [name for name, record in done.items() if record.is_bad]
    print(f"Failed or overran: {', '.join(bad) or 'none'}. Parts left: {len(waiting)}.")
    print(f"The report is {folder / 'report.md'}")
    return int(bool(bad))
