"""How many times as fast as PyTorch fnn is meant to be on a GPU, and how fast it was."""

import dataclasses

from benchmarks.gpu_check.machine import on_gpu
from benchmarks.gpu_check.records import Record
from benchmarks.standings import over, spread

COLUMNS = ["Aim", "Part", "Peer", "Measured (quartiles)", "Verdict", "Beside the fastest PyTorch"]


@dataclasses.dataclass(frozen=True)
class Aim:
    title: str
    workload: str
    ours: str
    peers: tuple[str, ...]  # the fastest counts
    ratio: float


AIMS = [
    Aim("`torch.compile` on the GPT", "gpt", "fnn step", ("torch compile", "torch graphs"), 1.2),
    Aim("PyTorch on the two-block CNN, through `fit`", "cnn", "fnn fit", ("torch eager",), 5),
]


def rows(records: dict[str, Record]) -> list[list[str]]:
    return [
        [f"{aim.ratio} times {aim.title}", part, *_judge(aim, records.get(part))]
        for aim in AIMS
        for part in (f"{aim.workload}-float32", f"{aim.workload}-bfloat16")
    ]


def _judge(aim: Aim, record: Record | None) -> list[str]:
    race = record.results[0] if record and record.results else {"steps": {}}
    steps = race["steps"]
    if not record or aim.ours not in steps or not steps.keys() & aim.peers:
        return ["", "", "not measured", ""]
    ratios = {name: over(steps[name], steps[aim.ours]) for name in steps if "torch" in name}
    peer = min(ratios.keys() & aim.peers, key=ratios.__getitem__)
    fastest = min(ratios, key=ratios.__getitem__)
    if not on_gpu(record.machine):
        verdict = "not judged: no GPU"
    elif ratios[peer][0] < aim.ratio:  # whatever a missing peer would have done
        verdict = "**missed**"
    elif missing := [name for name in aim.peers if name not in steps]:
        verdict = f"not judged: {missing[0]} did not run"
    elif not race["losses"]:
        verdict = "not judged: the losses were not compared"
    else:
        verdict = "**met**"
    return [peer, spread(ratios[peer]), verdict, f"{ratios[fastest][0]:.2f}, {fastest}"]
