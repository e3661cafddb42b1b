"""What saves, loads: anything comes back equal, or is refused with the old file left whole."""

import enum
import errno
import functools
import os
import stat
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import fnn
from fnn.cli.commands import main
from fnn.store import headers
from tests.support import assert_identical, python

TREE = {"w": np.ones(4, "f4")}
DTYPES = [
    *[
        "bool",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
    ],
    *[
        "float64",
        "complex64",
        ">f4",
        ">i2",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e4m3fnuz",
        "float8_e8m0fnu",
    ],
]
REFUSED = [
    *(
        np.ones(2, t)
        for t in ["complex128", "longdouble", "int4", "float8_e3m4", "float4_e2m1fn", "m8[s]"]
    ),
    *("text", 2**70, 1j, np.ma.array([1, 2], mask=[0, 1]), {"": 1}, {"\ud800": 1}),
]
KEYS = [
    ["a", "b c", "é", "0", "__x", "10", "9"],
    [*range(-1, 12)],
    [0.5, 10.0, 2.0],
    [False, True],
    [(0, "a"), (1, "b")],
    [b"x", b"y"],
    [*np.arange(3)],
]
Colour = enum.Enum("Colour", "RED")


def pick(rng, options):
    return options[rng.integers(len(options))]


def array(rng):
    match rng.integers(8):
        case 0:
            return pick(rng, [True, -3, 2**63, 0.1, np.inf])
        case 1:
            return jax.random.split(jax.random.key(1, impl=pick(rng, ["threefry2x32", "rbg"])))
    dtype, shape = np.dtype(pick(rng, DTYPES)), rng.integers(0, 4, rng.integers(0, 3))
    bits = rng.integers(0, 2 if dtype.kind == "b" else 256, shape.prod() * dtype.itemsize, "u1")
    return bits.view(dtype).reshape(shape).T


def note(rng):
    return pick(rng, [None, True, 2**70, -0.0, np.inf, "\ud800é", b"\0", np.float32(1), {1, 2}])


def tree(rng, leaf, depth=3):
    kind = rng.integers(4) if depth else 0
    if kind == 0:
        return leaf(rng)
    if kind == 1:
        return {key: tree(rng, leaf, depth // 3) for key in pick(rng, KEYS)}
    return (list, tuple)[kind - 2](tree(rng, leaf, depth - 1) for _ in range(rng.integers(3)))


def native(leaf):
    swapped = isinstance(leaf, np.ndarray) and not leaf.dtype.isnative
    return leaf.astype(leaf.dtype.newbyteorder("=")) if swapped else leaf


@pytest.fixture(scope="module")
def program():
    return fnn.export.inference(fnn.nn.Tanh(), {}, np.ones((1, 1), "f4"))


@pytest.mark.parametrize("seed", range(int(os.environ.get("FNN_DRAWS", 60))))
def test_random_trees_metrics_and_metadata_come_back_equal(seed, program, tmp_path):
    rng = np.random.default_rng(seed)
    saved = tree(rng, array)
    metrics = {name: pick(rng, [0, np.float16(0.5), -np.inf, 1e300]) for name in KEYS[0]}
    program.weights, program.metadata = {"all": saved}, {"notes": tree(rng, note)}
    fnn.save(tmp_path / "weights", saved)
    program.save(tmp_path / "program")
    with fnn.Checkpoints(tmp_path / "run") as checkpoints:
        checkpoints.save(saved, step=0, metrics=metrics)

    opened, want = fnn.export.load(tmp_path / "program"), jax.tree.map(native, saved)
    for got in fnn.load(tmp_path / "weights"), checkpoints.restore(), opened.weights["all"]:
        assert_identical(got, want)
    assert checkpoints.listing()[0].metrics == metrics
    assert opened.metadata == program.metadata


def deep(levels):
    return [deep(levels - 1)] if levels else 1


@pytest.mark.parametrize("bad", [*REFUSED, deep(300)], ids=lambda bad: type(bad).__name__)
def test_what_would_not_come_back_is_refused_before_anything_is_pruned(bad, tmp_path):
    with fnn.Checkpoints(tmp_path, max_to_keep=1) as checkpoints:
        checkpoints.save(TREE, step=1)
        with pytest.raises(fnn.Error):
            checkpoints.save({"w": bad}, step=2)
        with pytest.raises(ValueError, match="must be text"):
            checkpoints.save(TREE, step=2, metrics={1: 0.5})
    # Some versions of filelock remove their file.
    assert {path.name for path in tmp_path.iterdir()} - {".lock"} == {"000001-step-1.safetensors"}


@pytest.mark.parametrize("bad", [Path("a"), Colour.RED, len])
def test_metadata_of_other_classes_is_refused(bad, program, tmp_path):
    program.weights, program.metadata = {}, {"note": [bad]}
    with pytest.raises(ValueError, match="cannot save the metadata"):
        program.save(tmp_path / "program")
    assert not [*tmp_path.iterdir()]


def test_a_folders_retention_holds_unless_another_is_given(tmp_path):
    def save(steps, **settings):
        with fnn.Checkpoints(tmp_path, **settings) as checkpoints:
            for step in steps:
                checkpoints.save(TREE, step=step, metrics={"score" if step < 7 else "other": -step})
        return checkpoints.steps()

    save(range(7), max_to_keep=None, keep_best="score", mode="max")
    assert save([7]) == [*range(8)]
    assert fnn.Checkpoints(tmp_path).best() == 0
    assert save([8], max_to_keep=2) == [0, 7, 8]
    assert save([9]) == [0, 8, 9]
    assert save([10], keep_best=None) == [9, 10]


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run"), "dav+s://bucket/run"])
def test_a_url_is_never_taken_for_a_local_path(url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for call in [
        lambda: fnn.save(url, TREE),
        lambda: fnn.data.read_image(url, (1, 1, 1)),
        lambda: fnn.data.read_table(url, "y"),
        *(functools.partial(f, url) for f in (fnn.load, fnn.Checkpoints, fnn.TensorBoard)),
        *(functools.partial(f, url) for f in (fnn.data.read_array, fnn.data.mnist)),
    ]:
        with pytest.raises(ValueError, match="is a URL"):
            call()
    for options in ["--out", "gs://bucket/run"], ["--set", f"data.path={url}"]:
        with pytest.raises(SystemExit):
            main(["train", "line", *options])
        assert "is a URL" in capsys.readouterr().err
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_overwriting_keeps_a_files_mode(mode, tmp_path):
    fnn.save(path := tmp_path / "w", TREE)
    path.chmod(mode)
    fnn.save(path, TREE)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_file_system_without_chmod_or_synced_folders_still_saves(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOTSUP, "not supported")

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(problem, os.strerror(problem))

    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(os, "fchmod", refuse)
    monkeypatch.setattr(os, "fsync", fsync)
    with fnn.Checkpoints(tmp_path) as checkpoints:
        problem = errno.EINVAL
        checkpoints.save(TREE, step=1)
        assert_identical(checkpoints.restore(), TREE)
        problem = errno.EIO
        with pytest.raises(OSError, match="Input/output"):
            checkpoints.save(TREE, step=2)


def test_a_header_past_the_limit_is_neither_written_nor_read_unless_asked(tmp_path, monkeypatch):
    fnn.save(tmp_path / "large", TREE)
    monkeypatch.setattr(headers, "MAX_BYTES", 100)
    for call in lambda: fnn.load(tmp_path / "large"), lambda: fnn.save(tmp_path / "other", TREE):
        with pytest.raises(OSError, match="FNN_LARGE_HEADERS=1"):
            call()
    monkeypatch.setenv("FNN_LARGE_HEADERS", "1")
    assert_identical(fnn.load(tmp_path / "large"), TREE)


@pytest.mark.slow
def test_a_90_mb_header_is_refused_under_a_memory_cap(tmp_path):
    safetensors.numpy.save_file(TREE, tmp_path / "w", {"fnn": f"[{'[],' * 30_000_000}[]]"})
    code = """
import resource, fnn
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 50_000_000,) * 2)
fnn.load("w")
"""
    assert "its header takes 85 MiB" in python("-c", code, cwd=tmp_path, check=False).stderr


@pytest.mark.parametrize("dtype", ["float8_e5m2", "bfloat16", "V2"])
def test_an_array_of_an_unusual_type_in_metadata_comes_back(dtype, program, tmp_path):
    program.weights, program.metadata = {}, {"note": np.frombuffer(b"\1\2", dtype)}
    program.save(tmp_path / "program")
    assert_identical(fnn.export.load(tmp_path / "program").metadata, program.metadata)


def test_a_new_metric_in_a_folder_that_kept_the_highest_is_warned_of(tmp_path):
    with fnn.Checkpoints(tmp_path, keep_best="auc", mode="max") as checkpoints:
        checkpoints.save(TREE, step=1, metrics={"auc": 0.9})
    with pytest.warns(UserWarning, match="will now keep the lowest 'gini'"):
        assert fnn.Checkpoints(tmp_path, keep_best="gini").mode == "min"


def test_a_transfer_that_overflows_is_warned_of():
    with pytest.warns(UserWarning, match="became infinite"):
        fnn.transfer({"w": jax.numpy.array([1e6])}, {"w": np.zeros(1, "f2")})
