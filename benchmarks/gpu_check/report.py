"""The records as one page of Markdown."""

import collections
from collections.abc import Sequence

from benchmarks.gpu_check import aims
from benchmarks.gpu_check.machine import Machine, differences, on_gpu
from benchmarks.gpu_check.records import Record
from benchmarks.standings import table

_LAST_LINES = 25


def report(machine: Machine, names: Sequence[str], records: dict[str, Record]) -> str:
    """`names` are those of all the parts, whether they have run or not."""
    ran = {name: records[name] for name in names if name in records}
    parts = [[name, *_summary(ran.get(name))] for name in names]
    sections = {
        "Results from other code, devices or versions": [
            f"- **{name}**: {changes}."
            for name, record in ran.items()
            if (changes := differences(record.machine, machine))
        ],
        "Aims": [
            "A ratio is the peer's time over fnn's, so above 1 fnn is faster.\n",
            table(aims.COLUMNS, aims.rows(ran)),
        ],
        "Parts": [table(["Part", "Outcome", "Time, s", "Details"], parts)],
        "Failed tests": [
            f"- `{line['test']}`: {' '.join(line['reason'].split())[:300]}"
            for record in ran.values()
            for line in record.failed_tests
        ],
        "Benchmark": [
            f"### {name}\n\n{line['table']}\n"
            for name, record in ran.items()
            for line in record.results
            if "table" in line
        ],
        "Last output of the parts that stopped": [
            f"### {name}\n\n````\n{_ending(record.output)}\n````\n"
            for name, record in ran.items()
            if record.is_bad and not (record.outcome == "failed" and record.failed_tests)
        ],
        "Machine": [table(["What", "Which"], machine.items())],
    }
    blocks = ["# GPU check", device(machine)]
    for title, lines in sections.items():
        blocks += [f"## {title}", "\n".join(lines).strip()] if lines else []
    return "\n\n".join(blocks) + "\n"


def device(machine: Machine) -> str:
    if on_gpu(machine):
        return f"**The device is a GPU: {machine['Device']}.**"
    return f"**The device is the {machine['Backend'].upper()}: JAX found no GPU.**"


def log(records: dict[str, Record]) -> str:
    return "".join(f"######## {name}\n{record.output}\n" for name, record in records.items())


def _summary(record: Record | None) -> list[str]:
    if record is None:
        return ["not run", "", ""]
    counts = collections.Counter(line["outcome"] for line in record.results if "test" in line)
    details = [f"{count} {outcome}" for outcome, count in sorted(counts.items())]
    details += [f"{name} failed" for line in record.results for name in line.get("failures", ())]
    return [record.outcome, f"{record.seconds:.0f}", ", ".join(details)]


def _ending(output: str) -> str:
    return "\n".join(line[:300] for line in output.splitlines()[-_LAST_LINES:])
