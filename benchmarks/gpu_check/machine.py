"""What a result depends on: the device, the versions and the code."""

import hashlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import TypeAlias

Machine: TypeAlias = dict[str, str]

ROOT = Path(__file__).resolve().parents[2]
_CODE = ["src/**/*.py", "tests/**/*.py", "benchmarks/**/*.py", "conftest.py", "pyproject.toml"]
_PACKAGES = ["jax", "jaxlib", "optax", "numpy", "torch", "triton", "flax", "pytest"]
_VARIABLES = ["XLA_FLAGS", "JAX_DEFAULT_MATMUL_PRECISION", "JAX_ENABLE_X64", "NVIDIA_TF32_OVERRIDE"]


def environment() -> dict[str, str]:
    """For a process that uses this checkout's fnn, and shares the GPU."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONUNBUFFERED": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return os.environ | settings | {"PYTHONPATH": path}


def describe() -> Machine:
    """Asks another process, so that this one never holds the GPU."""
    command = [sys.executable, "-m", __name__]
    asked = subprocess.run(command, cwd=ROOT, env=environment(), stdout=subprocess.PIPE, text=True)
    if asked.returncode:
        sys.exit(f"fnn or JAX does not start under {sys.executable}; the error is above")
    return json.loads(asked.stdout.splitlines()[-1])


def on_gpu(machine: Machine) -> bool:
    return machine["Backend"] == "gpu"


def differences(one: Machine, other: Machine) -> str:
    """Where `one` is not as `other`, in words. Empty if they are the same."""
    names = [name for name in one | other if one.get(name) != other.get(name)]
    return "; ".join(f"{name} was {one.get(name)}, and is {other.get(name)}" for name in names)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _look() -> Machine:
    import jax

    from fnn.ops import native

    device, kernels = jax.devices()[0], native.choice()
    return {
        "Backend": jax.default_backend(),
        "Device": device.device_kind,
        "Runtime": " ".join(device.client.platform_version.split()),
        "Host": f"{_processor()}, {cores()} cores",
        "CPU kernels": kernels.name or f"not in use ({kernels.reason})",
        "Code": _digest(),
        "Python": platform.python_version(),
        **{name: _version(name) for name in _PACKAGES},
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _digest() -> str:
    """Of the files themselves: a copy may have no git, and a checkout may have edits."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _CODE for path in ROOT.glob(pattern)):
        digest.update(bytes(path.relative_to(ROOT)) + b"\0" + path.read_bytes())
    return digest.hexdigest()[:12]


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


if __name__ == "__main__":
    print(json.dumps(_look()))
