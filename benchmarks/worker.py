"""One contestant on one workload, in a process of its own. It takes orders on standard input."""

import importlib
import json
import os
import resource
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any

from benchmarks.workloads import Workload


def serve(library: str, variant: str, name: str, settings: str) -> Iterator[Any]:
    """A reply once the library is imported, and then one for each order. The first is to start."""
    module = importlib.import_module(f"benchmarks.contestants.{library}_models")
    workload = Workload(**json.loads(settings))
    data = workload.data()
    yield {"version": module.VERSION, "device": module.DEVICE}

    if not sys.stdin.readline():
        return
    start = time.perf_counter()
    contestant = module.Contestant(name, workload, variant, data)
    steps = contestant.train()
    first = time.perf_counter() - start
    contestant.train()
    first -= (time.perf_counter() - start - first) * (steps - 1) / steps
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    yield {"first": first, "memory": peak}

    for action, argument in map(json.loads, sys.stdin):
        if action == "share_weights":
            yield contestant.share_weights(argument)
            continue
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < argument:
            count += getattr(contestant, action)()
        yield elapsed / count


def main() -> None:
    # Libraries print, so replies get a copy of standard output, and all else goes to the log.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        for reply in serve(*sys.argv[1:]):
            print(json.dumps([reply, None]), file=replies)
    except Exception as error:
        traceback.print_exc()
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        print(json.dumps([None, reason]), file=replies)


if __name__ == "__main__":
    main()
