import functools
import gzip
import hashlib
import http.server
import shutil
import struct
import threading

import numpy as np
import pytest

import fnn
from fnn.data import digits
from fnn.data.idx import read_idx
from tests.support import assert_identical

FILES = [digits.BUNDLED / f"{name}-ubyte.gz" for name in digits._FILES]


def idx(array, code=0x08):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server that stands in for the mirrors: an empty one, then one with the sample."""
    served = shutil.copytree(digits.BUNDLED, tmp_path / "served/full")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served.parent)
    checksums = tuple(hashlib.md5(gzip.decompress(f.read_bytes())).hexdigest() for f in FILES)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        urls = [f"http://127.0.0.1:{server.server_port}/{name}/" for name in ("empty", "full")]
        monkeypatch.setattr(digits, "_MIRRORS", dict.fromkeys(digits._MIRRORS, urls))
        monkeypatch.setitem(digits._CHECKSUMS, "mnist", checksums)
        monkeypatch.setenv("FNN_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield served
        server.shutdown()


def test_the_sample_is_the_start_of_mnist():
    (images, labels), (test_images, test_labels) = fnn.data.mnist_sample()
    assert (images.shape, test_images.shape) == ((5000, 28, 28, 1), (1000, 28, 28, 1))
    assert (labels[:5].tolist(), test_labels[:5].tolist()) == ([5, 0, 4, 1, 9], [7, 2, 1, 0, 4])


def test_a_download_tries_each_mirror_is_cached_and_heals(mirror, tmp_path):
    assert_identical(fnn.data.mnist(), fnn.data.mnist_sample())
    (tmp_path / "cache/mnist" / FILES[1].name).write_bytes(b"damaged")
    (mirror / FILES[0].name).unlink()
    assert_identical(fnn.data.mnist(), fnn.data.mnist_sample())


def test_a_download_with_the_wrong_content_is_not_kept(mirror, tmp_path):
    with pytest.raises(OSError, match=r"(?s)could not download fashion-mnist.*404.*wrong checksum"):
        fnn.data.fashion_mnist()
    assert [*(tmp_path / "cache/fashion-mnist").iterdir()] == []


def test_a_folder_may_hold_the_files_packed_unpacked_or_dotted(tmp_path):
    shutil.copy(FILES[0], tmp_path)
    shutil.copy(FILES[1], tmp_path / FILES[1].stem)
    (tmp_path / FILES[2].name).write_bytes(gzip.decompress(FILES[2].read_bytes()))
    with pytest.raises(OSError, match="t10k-labels-idx1-ubyte"):
        fnn.data.mnist(tmp_path)
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(gzip.decompress(FILES[3].read_bytes()))
    with pytest.warns(UserWarning, match="not the published mnist"):
        assert_identical(fnn.data.mnist(tmp_path), fnn.data.mnist_sample())
    shutil.copy(FILES[3], tmp_path / FILES[1].stem)
    with pytest.raises(OSError, match="for each label"):
        fnn.data.mnist(tmp_path)


@pytest.mark.parametrize("seed", range(20))
def test_idx_round_trips_and_any_truncation_is_refused(seed, tmp_path):
    rng, path = np.random.default_rng(seed), tmp_path / "file"
    code, dtype = [(0x08, "u1"), (0x0B, ">i2"), (0x0D, ">f4"), (0x0E, ">f8")][seed % 4]
    array = rng.integers(0, 200, rng.integers(1, 5, rng.integers(1, 4))).astype(dtype)
    content = gzip.compress(idx(array, code)) if seed % 3 else idx(array, code)
    path.write_bytes(content)
    assert np.array_equal(read_idx(path), array)
    path.write_bytes(content[: rng.integers(len(content))])
    with pytest.raises(OSError, match="as an IDX file"):
        read_idx(path)


def test_an_idx_header_that_claims_too_much_is_refused(tmp_path):
    (tmp_path / "file").write_bytes(struct.pack(">HBB2I", 0, 8, 2, 2**31, 2**31))
    with pytest.raises(OSError, match="the limit is"):
        read_idx(tmp_path / "file")
