"""One part, in processes of its own, under a time limit."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_check.machine import ROOT, Machine, environment
from benchmarks.gpu_check.parts import Part
from benchmarks.gpu_check.records import Record

_KEPT_CHARACTERS = 300_000  # of a part's output, from its end


def run(part: Part, machine: Machine, seconds: float) -> Record:
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="fnn-", ignore_cleanup_errors=True) as scratch:
        log, results = Path(scratch, "log"), Path(scratch, "results")
        results.touch()
        with log.open("w") as output:
            process = subprocess.Popen(
                [*part.command, f"--results={results}"],
                cwd=ROOT,
                # What a killed part leaves behind goes with this folder.
                env=environment() | part.environment | {"TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "overran"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        *lines, _ = results.read_text().split("\n")  # a killed part may leave half a line
        text = log.read_text(errors="replace")[-_KEPT_CHARACTERS:]
    return Record(outcome, time.monotonic() - began, machine, [*map(json.loads, lines)], text)
