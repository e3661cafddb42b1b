"""A run's checkpoints share one file for the arrays that it does not change."""

import shutil

import numpy as np
import optax
import pytest

import fnn
from tests.support import KEY, REGRESSION, assert_identical, normal
from tests.train.toys import fit

BASE = fnn.nn.Sequential(fc=fnn.nn.Linear(400, 400))
MODEL, PARAMS = fnn.add_lora(BASE, BASE.init(KEY), "fc", KEY, rank=1)
OPTIMIZER, FROZEN = fnn.optim.freeze(optax.adam(0.01), "!**/lora_*"), 4 * 400 * 400


def run(steps, folder=None, keep=None, **options):
    state = fnn.TrainState.create(MODEL, OPTIMIZER, KEY, params=PARAMS)
    options |= {"checkpoints": folder and fnn.Checkpoints(folder, keep), "max_steps": steps}
    return fit(MODEL, REGRESSION, OPTIMIZER, [(normal(2, 400),) * 2], state=state, **options)[0]


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_frozen_weights_are_written_once_and_a_moved_folder_goes_on(tmp_path):
    run(3, tmp_path / "a")
    folder = shutil.move(tmp_path / "a", tmp_path / "b")
    (shared,) = folder.glob("shared-*")
    written = shared.stat().st_mtime_ns
    state = run(6, folder)
    assert_identical(state, run(6))
    assert fnn.Checkpoints(folder).steps() == [1, 2, 3, 4, 5, 6]
    assert (FROZEN < size(folder) < 1.3 * FROZEN, shared.stat().st_mtime_ns) == (True, written)
    for checkpoint in fnn.Checkpoints(folder).listing()[:-1]:
        checkpoint.path.unlink()
    assert_identical(fnn.Checkpoints(folder).restore(state), state)
    assert_identical(fnn.load(fnn.Checkpoints(folder).listing()[0].path)["params"], state.params)
    placed = fnn.parallel.fully_sharded("cpu").put(state)
    restored = fnn.Checkpoints(folder).restore(placed).params["fc"]["weight"]
    assert restored.sharding == placed.params["fc"]["weight"].sharding


def test_a_frozen_weight_that_a_callback_changes_is_saved_and_the_old_file_goes(tmp_path):
    def change(run):
        if run.step == 2:
            run.state.params["fc"]["weight"] += 1

    state = run(3, tmp_path, keep=1, callbacks=[change])
    assert_identical(fnn.Checkpoints(tmp_path).restore(state), state)
    assert size(tmp_path) < 1.1 * FROZEN


def test_a_missing_or_damaged_shared_file_is_named(tmp_path):
    run(1, tmp_path)
    (shared,) = tmp_path.glob("shared-*")
    content = np.fromfile(shared, np.uint8)
    content[-9] ^= 1
    content.tofile(shared)
    with pytest.raises(fnn.FileError, match=f"{shared.name} is damaged"):
        fnn.Checkpoints(tmp_path).restore()
    shared.unlink()
    with pytest.raises(fnn.FileError, match=f"{shared.name}, which is missing"):
        fnn.Checkpoints(tmp_path).restore()


def test_a_damaged_shared_file_is_written_again(tmp_path):
    run(2, tmp_path)
    (shared,) = tmp_path.glob("shared-*")
    shared.write_bytes(shared.read_bytes()[:-1] + b"?")
    for checkpoint in tmp_path.glob("*-step-*"):
        checkpoint.unlink()
    state = run(3, tmp_path)
    assert_identical(fnn.Checkpoints(tmp_path).restore(state), state)


def test_a_copy_under_another_name_keeps_its_shared_file(tmp_path):
    state = run(2, tmp_path)
    shutil.copy(fnn.Checkpoints(tmp_path).listing()[-1].path, tmp_path / "keep.safetensors")
    with fnn.Checkpoints(tmp_path, 1) as checkpoints:
        checkpoints.save(state, step=99)
    assert_identical(fnn.load(tmp_path / "keep.safetensors")["params"], state.params)
