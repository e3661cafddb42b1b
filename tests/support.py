"""What many tests share: comparisons, the reference values, and a few small models."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests/reference"
CASES = json.loads((REFERENCE / "cases.json").read_text())
KEY = jax.random.key(0)
# Accelerators have coarser exponentials and logarithms than the CPU, a TPU most of all.
SLACK = {"cpu": 1, "tpu": 30}.get(jax.default_backend(), 4)
REGRESSION = fnn.supervised(fnn.losses.squared_error)
CLASSIFICATION = fnn.supervised(fnn.losses.cross_entropy, accuracy=fnn.metrics.accuracy)


def cases(topic, keep=lambda case: True):
    return pytest.mark.parametrize(
        ("name", "case"),
        [pytest.param(n, c, id=n) for n, c in CASES[topic]["cases"].items() if keep(c)],
    )


def arrays(topic, name):
    with np.load(REFERENCE / f"{topic}.npz", allow_pickle=False) as file:
        return {k.removeprefix(f"{name}/"): file[k] for k in file if k.startswith(f"{name}/")}


def nhwc(x):
    return np.moveaxis(x, 1, -1)


def hwio(w):
    return w.transpose(*range(2, w.ndim), 1, 0)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def assert_close(got, want, tolerance=1e-5):
    """In each array, max|got - want| is at most `tolerance` times max|want|."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape, path
        assert np.abs(a - b).max(initial=0) <= SLACK * tolerance * np.abs(b).max(initial=0), path


def assert_identical(got, want):
    def bits(leaf):
        leaf = jax.random.key_data(leaf) if "key" in str(getattr(leaf, "dtype", "")) else leaf
        return np.asarray(leaf).dtype, np.shape(leaf), np.asarray(leaf).tobytes()

    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert bits(a) == bits(b), path


@contextlib.contextmanager
def compilations():
    """Collects the name of each function that XLA compiles."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def python(*arguments, cwd=None, check=True, env=None):
    """Run a fresh interpreter, in which fnn's own use of a deprecated API fails."""
    command = [sys.executable, "-W", "error::DeprecationWarning:__main__", *map(str, arguments)]
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=600
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def stateful_net():
    """A classifier of 4 features into 3 classes that has buffers and draws keys."""
    nn = fnn.nn
    return nn.Sequential(
        hidden=nn.Linear(4, 8, bias=False),
        norm=nn.BatchNorm(8),
        act=nn.Tanh(),
        drop=nn.Dropout(0.25),
        out=nn.Linear(8, 3),
    )


def blobs(count=50):
    x = normal(count, 4)
    return x, x[:, :3].argmax(1)


def training(model, key=KEY):
    return fnn.Context(train=True, key=key, buffers=model.init_buffers())


class Custom(fnn.Module):
    """Holds the given attributes, and calls `forward(self, ...)`."""

    def __init__(self, forward, **attributes):
        self.forward = forward
        for name, value in attributes.items():
            setattr(self, name, value)

    def __call__(self, *args, **kwargs):
        return self.forward(self, *args, **kwargs)


class Counter(fnn.Module):
    def __init__(self):
        self.count = fnn.Buffer((), fnn.init.Constant(0), dtype=jnp.int32)

    def __call__(self, x):
        self.count.set(self.count.value + 1)
        return x
