"""One contestant on one workload, in a process of its own. It takes orders on standard input."""

import importlib
import json
import os
import resource
import sys
import time

from benchmarks.workloads import WORKLOADS


def main(library: str, variant: str, name: str) -> None:
    # Libraries print, so replies get a copy of standard output, and all else goes to the log.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    module = importlib.import_module(f"benchmarks.contestants.{library}_models")
    data = WORKLOADS[name].data()
    start = time.perf_counter()
    contestant = module.Contestant(name, WORKLOADS[name], variant, data)
    contestant.train()
    print(
        json.dumps({"first": time.perf_counter() - start, "version": module.VERSION}), file=replies
    )

    for order in sys.stdin:
        action, seconds = order.split()
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < float(seconds):
            count += getattr(contestant, action)()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        print(json.dumps({"time": elapsed / count, "memory": peak}), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
