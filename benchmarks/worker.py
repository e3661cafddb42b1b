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
    steps = contestant.train()
    first = time.perf_counter() - start
    contestant.train()
    first -= (time.perf_counter() - start - first) * (steps - 1) / steps
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(json.dumps({"first": first, "memory": peak, "version": module.VERSION}), file=replies)

    for action, argument in map(json.loads, sys.stdin):
        if action == "share_weights":
            print(contestant.share_weights(argument), file=replies)
            continue
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < argument:
            count += getattr(contestant, action)()
        print(elapsed / count, file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
