"""What became of each part, and the file that keeps it from one call to the next."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Literal

from benchmarks.gpu_check.machine import Machine

FILE = "results.json"


@dataclasses.dataclass(frozen=True)
class Record:
    # A part overruns its own limit. It is unfinished if the call's time ends first.
    outcome: Literal["passed", "failed", "overran", "unfinished"]
    seconds: float
    machine: Machine
    results: list[dict[str, Any]]
    output: str

    @property
    def failed_tests(self) -> list[dict[str, Any]]:
        return [line for line in self.results if line.get("outcome") == "failed"]

    @property
    def is_bad(self) -> bool:
        return self.outcome in ("failed", "overran") or bool(self.failed_tests)


def load(folder: Path) -> dict[str, Record]:
    stored = json.loads((folder / FILE).read_text()) if (folder / FILE).exists() else {}
    return {name: Record(**fields) for name, fields in stored.items()}


def save(folder: Path, records: dict[str, Record]) -> None:
    stored = {name: dataclasses.asdict(record) for name, record in records.items()}
    write(folder / FILE, json.dumps(stored))


def write(path: Path, text: str) -> None:
    """All of it or nothing, since the call may be killed at any time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
