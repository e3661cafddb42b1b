"""The parts, with the most telling first."""

import dataclasses
import importlib.util
import sys
from collections.abc import Sequence

from benchmarks.workloads import WORKLOADS

# What a GPU does differently.
_FIRST = [
    "tests/test_accelerators.py",
    "tests/ops/test_attention_forms.py",
    "tests/nn/test_attention.py",
]
_MODELS = [f"tests/models/test_{name}.py" for name in ("gpt2", "lenet", "generation")]
_AIMED = [("gpt", "bfloat16"), ("cnn", "float32"), ("gpt", "float32"), ("cnn", "bfloat16")]


@dataclasses.dataclass(frozen=True)
class Part:
    """A command. It is also given `--results=FILE`, to which it may add lines of JSON."""

    name: str
    command: list[str]
    environment: dict[str, str] = dataclasses.field(default_factory=dict)


def plan(gpu: bool, jobs: int, rounds: int, without: Sequence[str]) -> list[Part]:
    def races(pairs: list[tuple[str, str]]) -> list[Part]:
        return [_benchmark(name, dtype, gpu, rounds, without) for name, dtype in pairs]

    done = [f"--ignore={path}" for path in _FIRST]
    operations = ["tests/ops", *_MODELS, *done, "--ignore=tests/ops/test_native.py"]
    others = [(name, dtype) for name in WORKLOADS for dtype in ("bfloat16", "float32")]
    return [
        tests("accelerator", [*_FIRST, "-m", "not slow and not pretrained"], gpu, jobs),
        tests("layers", ["tests/nn", *done], gpu, jobs),
        tests("loop", ["tests/train"], gpu, jobs),
        *races(_AIMED),
        tests("operations", operations, gpu, jobs),
        *races([pair for pair in others if pair not in _AIMED]),
    ]


def tests(name: str, arguments: Sequence[str], gpu: bool, jobs: int) -> Part:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--color=no", *arguments]
    command += ["-p", "benchmarks.gpu_check.outcomes", "-p", "no:cacheprovider"]
    command += ["--continue-on-collection-errors"]
    if jobs > 1 and importlib.util.find_spec("xdist"):
        command += [f"--numprocesses={jobs}", "--dist=worksteal"]
    # The tests turn LLVM's optimizer off, which XLA does not support on a GPU.
    return Part(name, command, {"FNN_OPTIMIZE": "1"} if gpu else {})


def _benchmark(name: str, dtype: str, gpu: bool, rounds: int, without: Sequence[str]) -> Part:
    command = [sys.executable, "-m", "benchmarks", f"--workloads={name}", f"--dtype={dtype}"]
    command += [f"--rounds={rounds}", "--keep-going", "--no-latency"]
    command += ["--without", "by-hand", "equinox", "keras", *without]
    if name == "cnn":  # calls of a second or more, so that their tracing counts for little
        command += [f"--fit-epochs={100 if gpu else 25}"]
    if gpu:  # A wait ends each epoch, and after a few steps it would leave a GPU idle.
        command += ["--batches=100", "--cuda-graphs", "--default-allocator"]
    # PyTorch stays on the CPU if JAX does.
    return Part(f"{name}-{dtype}", command, {} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
