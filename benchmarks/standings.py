"""A race as a Markdown table."""

from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks.race import Race


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (columns, *rows))
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def over(times: Sequence[float], baseline: Sequence[float]) -> list[float]:
    """The median and the quartiles of the ratio in each round."""
    return np.percentile(np.divide(times, baseline), [50, 25, 75]).tolist()


def spread(ratio: Sequence[float]) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*ratio)


def standings(race: Race) -> str:
    workload, steps = race.workload, race.steps
    baseline = "fnn fit" if workload.shuffles and "fnn fit" in steps else next(iter(steps))

    def row(name: str) -> list[str]:
        step, facts = np.median(steps[name]), race.facts[name]
        cells = [name, facts["version"], f"{1e3 * step:.3g}"]
        cells += [spread(over(steps[name], steps[baseline]))]
        cells += [f"{workload.flops / step / race.rate:.0%}"]
        cells += [f"{1e3 * np.median(race.latencies[name]):.3g}" if name in race.latencies else ""]
        return [*cells, f"{facts['first']:.1f}", f"{facts['memory'] / 1e6:.0f}"]

    heading = (
        f"{workload.title}, batch {workload.shape[0]}, in {workload.dtype} on the "
        f"{race.device.upper()}. A matrix product runs at {race.rate / 1e9:.0f} GFLOP/s."
    )
    if race.losses:
        check = " From the same weights, fnn's loss is {:.6g} and PyTorch's {:.6g}."
        heading += check.format(*race.losses)
    columns = ["Contestant", "Version", "Step, ms", f"Over {baseline} (quartiles)", "Of that rate"]
    columns += ["Latency, ms", "First step, s", "Host's peak, MB"]
    failures = "\n".join(f"- {name} failed: {reason}" for name, reason in race.failures.items())
    return "\n\n".join(filter(None, [heading, table(columns, map(row, steps)), failures]))
