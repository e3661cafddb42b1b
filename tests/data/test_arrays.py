import contextlib
import gzip
import io
import struct
import zipfile

import numpy as np
import pytest

import fnn
from fnn.data import read_array, split

CODES = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}


def idx(array):
    header = struct.pack(
        f">HBB{array.ndim}I", 0, CODES[array.dtype.str[1:]], array.ndim, *array.shape
    )
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def files(array):
    return {
        "a.idx": idx(array),
        "a-ubyte.gz": gzip.compress(idx(array)),
        "a.NPY": saved(np.save, np.asfortranarray(array)),
        "big-endian.npy": saved(np.save, array.astype(array.dtype.newbyteorder(">"))),
        "a.npz": saved(np.savez_compressed, x=array),
    }


@pytest.mark.parametrize("dtype", CODES)
def test_random_arrays_read_back_and_random_damage_is_an_error_of_fnn(dtype, tmp_path):
    rng = np.random.default_rng(CODES[dtype])
    array = rng.uniform(0, 100, rng.integers(1, 5, rng.integers(1, 5))).astype(dtype)
    for name, content in files(array).items():
        (path := tmp_path / name).write_bytes(content)
        np.testing.assert_array_equal(np.array(read_array(path)), array, strict=True)
        for place in rng.integers(len(content), size=40):
            path.write_bytes(content[:place])
            with pytest.raises(fnn.Error, match=name):
                read_array(path)
            path.write_bytes(content[:place] + rng.bytes(1) + content[place + 1 :])
            with contextlib.suppress(fnn.Error, UserWarning, SyntaxWarning, DeprecationWarning):
                read_array(path)


def test_a_header_that_claims_terabytes_is_refused(tmp_path):
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    (tmp_path / "a.npy").write_bytes(header := saved(np.lib.format.write_array_header_1_0, claim))
    (tmp_path / "a.idx").write_bytes(struct.pack(">HBB2I", 0, 8, 2, 10**6, 10**6))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header)
    for name, message in {"a.npy": "file size", "a.idx": "limit", "a.npz": "limit"}.items():
        with pytest.raises(OSError, match=message):
            read_array(tmp_path / name)


def test_pickles_text_and_unnamed_choices_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "all.npz", objects=np.array([{}]), text=["a"])
    for arguments, message in [
        (["objects.npy"], "Python objects"),
        (["all.npz", "objects"], "Object arrays cannot be loaded"),
        (["all.npz", "text"], "not rows of numbers"),
        (["all.npz"], r"name one of its arrays, \['objects', 'text'\]"),
    ]:
        with pytest.raises(OSError, match=message):
            read_array(tmp_path / arguments[0], *arguments[1:])


def test_a_split_is_a_seeded_partition_that_keeps_rows_together(tmp_path):
    np.save(tmp_path / "x.npy", rows := np.arange(100))
    (a, minus_a), (b, minus_b) = split((read_array(tmp_path / "x.npy"), -rows), 0.25)
    assert not isinstance(a, np.ndarray)
    assert np.array_equal(np.r_[a, b], -np.r_[minus_a, minus_b])
    assert sorted(np.r_[a, b]) == [*range(100)]
    order = np.random.RandomState(np.random.PCG64([0, 0, 1])).permutation(100)
    assert b[:].tolist() == sorted(order[:25]) != split(rows, 0.25, seed=1)[1].tolist()
    assert np.array_equal(np.concatenate([*fnn.data.Batches(a, 7)]), -minus_a)
    with pytest.raises(ValueError, match="leaves one side empty"):
        split(rows, 0.001)
