import json
import os
import pickle
import struct
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import fnn
from fnn.store import headers
from tests.support import KEY, assert_identical, normal, stateful_net


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.mark.parametrize(
    "tree",
    [
        {"a": [jnp.ones((2, 0)), (jnp.int8(3), None)], "b": {}, "ü/ñ": jnp.array([True])},
        {2: jnp.bfloat16(1.5), 10: jnp.float16(-0.0), 11: jnp.complex64(1j)},
        {"key": KEY, "keys": jax.random.split(jax.random.key(1, impl="rbg"), 3)},
        {
            "wide": np.array([2**40 + 1]),
            "fine": np.array(0.1),
            "int": 3,
            "float": 0.1,
            "bool": True,
        },
        jnp.array([jnp.nan, jnp.inf]),
        {},
    ],
)
def test_any_tree_comes_back_bit_for_bit(tree, path):
    fnn.save(path, tree)
    assert_identical(fnn.load(path), tree)
    assert_identical(fnn.load(path, like=tree), tree)


def test_strided_and_big_endian_arrays_keep_their_values(path):
    matrix = normal(4, 6)
    tree = {"transposed": matrix.T, "sliced": matrix[::-1, ::2], "swapped": matrix.astype(">f4")}
    fnn.save(path, tree)
    for loaded in (fnn.load(path), safetensors.numpy.load_file(path)):
        assert all(np.array_equal(loaded[name], tree[name]) for name in tree)


def test_a_train_state_opens_with_its_classes_or_as_plain_containers(path):
    state = fnn.TrainState.create(stateful_net(), optax.adam(0.1), KEY)
    fnn.save(path, state)
    assert_identical(fnn.load(path, like=jax.eval_shape(lambda: state)), state)
    assert_identical(fnn.load(path)["opt_state"][0]["mu"], state.opt_state[0].mu)


def test_a_strict_load_lists_every_difference(path):
    fnn.save(path, {"shape": jnp.ones(2), "dtype": jnp.ones(2), "extra": jnp.ones(1)})
    like = {"shape": jnp.ones(3), "dtype": jnp.ones(2, jnp.bfloat16), "missing": jnp.ones(1)}
    with pytest.raises(ValueError, match="weights.safetensors does not fit") as caught:
        fnn.load(path, like=like)
    for part in (
        "missing: missing",
        "extra: extra",
        "shape should be float32[3]",
        "be bfloat16[2]",
    ):
        assert part in str(caught.value)


def test_a_selector_saves_or_loads_a_part(path):
    saved, like = {"a": jnp.ones(2), "b": jnp.float32(3)}, {"a": jnp.zeros(2), "b": jnp.float32(9)}
    for only in (None, "a"):
        fnn.save(path, saved, only=only)
        assert_identical(fnn.load(path, like=like, only="a"), {"a": saved["a"], "b": like["b"]})
    assert list(fnn.load(path)) == ["a"]
    for only in (None, "b"):
        with pytest.raises(ValueError, match="missing: b"):
            fnn.load(path, like=like, only=only)


def test_another_librarys_file_loads_as_a_flat_dict(path):
    safetensors.numpy.save_file({"fc.weight": normal(2, 3)}, path, {"format": "pt"})
    assert_identical(fnn.load(path), {"fc.weight": normal(2, 3)})


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"name": "text"}, "'name': a str"),
        ({"f": len}, "no array of numbers"),
        ({"a/b": 1, "a": {"b": 2}}, "share the path"),
        ({"": 1}, "empty key"),
    ],
)
def test_what_cannot_be_saved_raises_and_leaves_the_old_file(tree, message, path):
    fnn.save(path, {"old": 1})
    with pytest.raises(ValueError, match=message):
        fnn.save(path, tree)
    assert (fnn.load(path), [*path.parent.iterdir()]) == ({"old": 1}, [path])


def test_a_file_follows_the_umask_and_its_folder_is_made(tmp_path):
    before = os.umask(0o027)
    try:
        fnn.save(tmp_path / "new/w", {})
    finally:
        os.umask(before)
    assert (tmp_path / "new/w").stat().st_mode & 0o777 == 0o640


def test_only_old_leftovers_are_swept(path):
    old, fresh = (path.with_name(".fnn-partial-" + digit * 32) for digit in "01")
    old.mkdir(), fresh.mkdir()
    os.utime(old, (0, time.time() - 2 * 24 * 3600))
    fnn.save(path, {})
    assert (old.exists(), fresh.exists()) == (False, True)


def header(entries):
    text = json.dumps(entries).encode()
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    "content",
    [
        b"",
        pickle.dumps({"a": 1}),
        struct.pack("<Q", 2**62) + b"{}",
        header({"a": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}),
        header({"a": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 0]}}),
        header({"__metadata__": {"fnn": "[" * 100_000}}),
        header({"__metadata__": {"fnn": "3"}}),
    ],
    ids=["empty", "pickle", "huge header", "huge tensor", "huge shape", "nested", "no table"],
)
def test_a_hostile_file_is_refused_by_name(content, path):
    path.write_bytes(content)
    with pytest.raises(OSError, match="weights.safetensors is damaged"):
        fnn.load(path)


def test_a_missing_file_and_a_newer_format_say_so(path, monkeypatch):
    with pytest.raises(OSError, match="does not exist"):
        fnn.load(path)
    with monkeypatch.context() as patch:
        write = headers.write
        patch.setattr(headers, "write", lambda fields: write({**fields, "version": 3}))
        fnn.save(path, {})
    with pytest.raises(OSError, match="format version 3; upgrade fnn"):
        fnn.load(path)
