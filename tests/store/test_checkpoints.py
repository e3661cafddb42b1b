import resource
import shutil
import signal

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import fnn
from tests.support import CASES, assert_identical, cases, python


def save(checkpoints, *steps, **options):
    return [checkpoints.save({"w": jnp.float32(step)}, step=step, **options) for step in steps]


@cases("saver", lambda c: c["max_to_keep"] != 0 and None not in c["runs"][0])
def test_the_same_checkpoints_are_kept_as_by_tensorflows_saver(name, case, tmp_path):
    if name == "restart":  # a new Saver forgets the old files; fnn never does
        case = CASES["saver"]["cases"]["restart_and_recover"]
    keep = [] if case["max_to_keep"] == "default" else [case["max_to_keep"]]
    for steps in case["runs"]:
        save(checkpoints := fnn.Checkpoints(tmp_path, *keep), *steps)
    assert sorted(f"model-{step}" for step in checkpoints.steps()) == case["result"]["on_disk"]
    assert len([*tmp_path.glob("*.safetensors")]) == len(checkpoints.steps())
    assert f"model-{checkpoints.restore()['w']:.0f}" == case["result"]["latest_checkpoint"]
    assert checkpoints.latest() == steps[-1]


def test_an_absent_folder_has_no_checkpoint_and_is_not_made(tmp_path):
    checkpoints = fnn.Checkpoints(tmp_path / "absent")
    assert (checkpoints.latest(), checkpoints.steps(), checkpoints.listing()) == (None, [], [])
    with pytest.raises(OSError, match="holds no checkpoint"):
        checkpoints.restore()
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize(("mode", "best"), [("min", 1), ("max", 2)])
def test_the_best_is_kept_beside_the_latest_across_restarts(mode, best, tmp_path):
    for step, score in enumerate([np.nan, 1.0, 9.0, 1.0, 5.0, 4.0]):
        checkpoints = fnn.Checkpoints(tmp_path, 2, keep_best="score", mode=mode)
        save(checkpoints, step, metrics={"score": score})
    assert (checkpoints.steps(), checkpoints.best()) == ([best, 4, 5], best)
    assert checkpoints.listing()[-1].metrics == {"score": 4.0}
    assert checkpoints.restore(step=checkpoints.best()) == {"w": best}
    with pytest.raises(ValueError, match=r"metrics are \['scor'\]"):
        save(checkpoints, 6, metrics={"scor": 0})


def test_a_subset_restore_leaves_the_rest_alone_and_a_full_one_is_strict(tmp_path):
    checkpoints, like = fnn.Checkpoints(tmp_path), {"a": jnp.float32(7), "b": jnp.float32(9)}
    checkpoints.save({"a": jnp.float32(1), "b": jnp.float32(3)}, step=0, only="a")
    assert checkpoints.restore(like, only="a") == {"a": 1, "b": 9}
    with pytest.raises(ValueError, match="missing: b"):
        checkpoints.restore(like)


def test_a_copied_folder_stands_on_its_own(tmp_path):
    save(fnn.Checkpoints(tmp_path / "a", 2), 1, 2)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    save(copy := fnn.Checkpoints(tmp_path / "b", 2), 3)
    assert (copy.steps(), fnn.Checkpoints(tmp_path / "a").steps()) == ([2, 3], [1, 2])


def test_leftovers_are_swept_and_other_files_are_never_deleted(tmp_path):
    (leftover := tmp_path / (".fnn-partial-" + "a" * 32)).mkdir()
    (leftover / ".tmp123").touch()
    others = [
        tmp_path / name for name in ("notes.tmp", "000001-step-1.safetensors", "w.safetensors")
    ]
    for path in others:
        fnn.save(path, {})
    save(fnn.Checkpoints(tmp_path, 1), 1, 2, 3)
    assert not leftover.exists()
    assert all(path.exists() for path in others)


def test_a_foreign_file_counts_as_damaged(tmp_path):
    first, second = save(checkpoints := fnn.Checkpoints(tmp_path), 1, 2)
    safetensors.numpy.save_file({"w": np.array(5, "f4")}, second)
    with pytest.raises(OSError, match=f"{second.name} is damaged"):
        checkpoints.restore(step=2)
    with pytest.warns(UserWarning, match="Taking the previous"):
        assert checkpoints.restore() == {"w": 1}
    first.write_bytes(b"")
    with pytest.raises(OSError, match=f"{first.name} is damaged"), pytest.warns(UserWarning):
        checkpoints.restore()


@pytest.mark.slow
def test_a_second_writer_is_refused_until_the_first_closes(tmp_path):
    code = (
        "import fnn, sys; c = fnn.Checkpoints(sys.argv[1]); print(c.restore()); c.save({}, step=2)"
    )
    with fnn.Checkpoints(tmp_path) as checkpoints:
        save(checkpoints, 1)
        second = python("-c", code, tmp_path, check=False)
        assert "'w'" in second.stdout
        assert "another writer" in second.stderr
    python("-c", code, tmp_path)
    assert checkpoints.steps() == [1, 2]


def test_a_full_disk_raises_and_leaves_the_earlier_checkpoint_whole(tmp_path):
    save(checkpoints := fnn.Checkpoints(tmp_path, 1), 1)
    before, big = sorted(tmp_path.iterdir()), {"w": np.ones(2**24, "f4")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**25, limits[1]))
    try:
        with pytest.raises(OSError, match=r"could not write .*step-2"):
            checkpoints.save(big, step=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert sorted(tmp_path.iterdir()) == before
    assert_identical(checkpoints.restore(), {"w": jnp.float32(1)})


def test_saving_a_step_again_loses_neither_metrics_nor_arrays(tmp_path):
    checkpoints = fnn.Checkpoints(tmp_path, keep_best="loss")
    checkpoints.save({"a": jnp.zeros(1), "b": jnp.zeros(1)}, step=1, metrics={"loss": 0.5})
    checkpoints.save(tree := {"a": jnp.ones(1), "b": jnp.ones(1)}, step=1)
    assert [(c.step, c.metrics) for c in checkpoints.listing()] == [(1, {"loss": 0.5})]
    with pytest.raises(ValueError, match="lose 1 of its arrays, such as 'b'"):
        checkpoints.save(tree, step=1, only="a")
    assert_identical(checkpoints.restore(), tree)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    fnn.save("~/w", {"w": jnp.ones(1)})
    save(fnn.Checkpoints("~/run"), 3)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert fnn.load("~/w")["w"] == 1
    assert fnn.Checkpoints(tmp_path / "home/run").steps() == [3]
