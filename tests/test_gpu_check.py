"""`make gpu-check`, with stand-ins for its parts."""

import json
import os
import select
import sys
import time

import pytest

from benchmarks.gpu_check import parts
from benchmarks.gpu_check.check import check
from tests.support import ROOT

CPU = {"Backend": "cpu", "Device": "cpu", "Code": "one"}
GPU = {"Backend": "gpu", "Device": "Card", "Code": "one"}
SLEEP = "import time; time.sleep(60)"


def part(name, code=""):
    return parts.Part(name, [sys.executable, "-S", "-c", code])


def counted(name, folder, code=""):
    """Each run adds its name to the file `ran`."""
    return part(name, f"print({name!r}, file=open({str(folder / 'ran')!r}, 'a'))\n{code}")


def writing(name, text):
    return part(name, f"import sys; open(sys.argv[1].partition('=')[2], 'w').write({text!r})")


def raced(name, steps, **rest):
    line = {"steps": steps, "losses": [1, 1], "failures": {}, "table": f"table of {name}"} | rest
    return writing(name, json.dumps(line) + "\n")


def ran(folder):
    return (folder / "ran").read_text().split()


def report(folder):
    return (folder / "report.md").read_text()


def test_a_later_call_runs_only_what_is_left(tmp_path):
    plan = [counted(name, tmp_path) for name in "abc"]
    assert check(plan, CPU, tmp_path, only=["b"]) == 0
    assert "| a | not run |" in report(tmp_path)
    check(plan, CPU, tmp_path)
    check(plan, CPU, tmp_path)
    assert ran(tmp_path) == ["b", "a", "c"]
    check(plan, CPU, tmp_path, only=["a"], again=True)
    assert ran(tmp_path) == ["b", "a", "c", "a"]
    assert report(tmp_path).count("| passed |") == 3


def test_a_failure_is_reported_and_remembered_and_the_rest_goes_on(tmp_path):
    plan = [counted("a", tmp_path, "raise OSError('no card')"), counted("b", tmp_path)]
    assert [check(plan, CPU, tmp_path) for _ in range(2)] == [1, 1]
    assert ran(tmp_path) == ["a", "b"]
    for text in ("| a | failed |", "| b | passed |", "OSError: no card"):
        assert text in report(tmp_path)
    assert "OSError: no card" in (tmp_path / "log.txt").read_text()


def test_a_part_that_overruns_is_ended_with_its_children(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    code = f"import os; held = open({str(pipe)!r}, 'wb', 0); os.fork(); held.write(b'.'); {SLEEP}"
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as reader:
        assert check([part("a", code), part("b")], CPU, tmp_path, limit=1.5) == 1
        assert reader.read(2) == b".."
        assert select.select([reader], [], [], 10)[0] and reader.read(1) == b""  # no writer is left
    assert "| a | overran |" in report(tmp_path) and "| b | passed |" in report(tmp_path)


def test_a_part_that_the_budget_cuts_short_is_no_failure_and_runs_again(tmp_path):
    plan = [part("a", SLEEP), part("b")]
    assert check(plan, CPU, tmp_path, deadline=time.monotonic() + 0.5) == 0
    assert "| a | unfinished |" in report(tmp_path) and "| b | not run |" in report(tmp_path)
    check([counted(name, tmp_path) for name in "ab"], CPU, tmp_path)
    assert ran(tmp_path) == ["a", "b"]


def test_half_a_line_of_results_is_dropped(tmp_path):
    check([writing("a", '{"test": "t", "outcome": "passed"}\n{"te')], CPU, tmp_path)
    assert "| 1 passed |" in report(tmp_path)


@pytest.mark.parametrize("change", [{"Code": "two"}, {"Device": "Other"}, {"jax": "9"}])
def test_results_from_elsewhere_are_refused_or_marked(change, tmp_path):
    plan, ((name, value),) = [part("a"), part("b")], change.items()
    check(plan, GPU, tmp_path, only=["a"])
    before, words = report(tmp_path), f"{name} was {GPU.get(name)}, and is {value}"
    with pytest.raises(SystemExit, match=words):
        check(plan, GPU | change, tmp_path)
    assert report(tmp_path) == before
    check(plan, GPU | change, tmp_path, mix=True)
    assert f"- **a**: {words}" in report(tmp_path) and "**b**" not in report(tmp_path)
    check(plan, GPU | change, tmp_path, again=True)
    assert words not in report(tmp_path)


def test_the_report_names_failed_tests_and_files_that_do_not_import(tmp_path):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "test_a.py").write_text("def test_good(): pass\ndef test_bad(): assert 1 == 2")
    (tmp_path / "test_b.py").write_text("import no_such_package")
    assert check([parts.tests("a", [str(tmp_path)], gpu=False, jobs=1)], CPU, tmp_path) == 1
    for text in ("| 2 failed, 1 passed |", "test_a.py::test_bad`: assert 1 == 2", "no_such_pack"):
        assert text in report(tmp_path)


@pytest.mark.parametrize(
    ("machine", "times", "row"),
    [
        (GPU, {"compile": 6, "graphs": 3}, "torch graphs | 1.50 (1.50 to 1.50) | **met** |"),
        (GPU, {"compile": 2, "graphs": 3}, "torch compile | 1.00 (1.00 to 1.00) | **missed** |"),
        (GPU, {"compile": 6, "graphs": 3, "captured": 1}, "| **met** | 0.50, torch captured |"),
        (GPU, {"compile": 6}, "| not judged: torch graphs did not run |"),
        (GPU, {"eager": 6}, "| gpt-float32 |  |  | not measured |"),
        (CPU, {"compile": 6}, "| 3.00 (3.00 to 3.00) | not judged: no GPU |"),
    ],
)
def test_an_aim_is_judged_beside_the_faster_peer_and_only_on_a_gpu(machine, times, row, tmp_path):
    steps = {"fnn step": [2]} | {f"torch {name}": [time] for name, time in times.items()}
    check([raced("gpt-float32", steps)], machine, tmp_path)
    assert row in report(tmp_path)
    device = "is a GPU: Card" if machine is GPU else "is the CPU"
    assert device in report(tmp_path).splitlines()[2]


def test_the_cnn_is_judged_through_fit_and_a_failed_peer_is_noted(tmp_path):
    steps = {"fnn step": [4], "fnn fit": [1], "torch eager": [6]}
    plan = [raced("cnn-bfloat16", steps, failures={"flax jit": "ImportError"})]
    assert check(plan, GPU, tmp_path) == 0
    for text in ("6.00 (6.00 to 6.00) | **met**", "| flax jit failed |", "table of cnn-bfloat16"):
        assert text in report(tmp_path)


def test_the_parts_name_tests_that_exist():
    words = [word for part in parts.plan(True, 1, 1, []) for word in part.command[1:]]
    paths = [word.removeprefix("--ignore=") for word in words if "tests/" in word]
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
