import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import optax
import pytest

import fnn
from fnn.cli.ensemble import folds_of
from fnn.store import container
from tests.fixtures import write
from tests.support import ROOT, assert_close, assert_identical, python
from tests.train.toys import climb, fit, line, weight

V1 = ROOT / "tests/fixtures/v1"
FILES = ["weights", "frozen", "training", "checkpoints/000002-step-3"]


def test_version_1_weights_and_checkpoints_open(tmp_path):
    assert_identical(fnn.load(V1 / "weights.safetensors"), write.TREE)
    shutil.copytree(V1 / "checkpoints", tmp_path / "copy")
    resumed, history = write.fit(epochs=3, checkpoints=tmp_path / "copy")
    whole, expected = write.fit(epochs=3)
    assert_close((resumed.params, history["loss"]), (whole.params, expected["loss"]))


def test_a_version_1_run_resumes_with_its_loaders_state_and_its_patience(tmp_path):
    """The loader's state was JSON, and EarlyStopping had no memory."""

    class Loader(write.Loader):
        def set_state(self, state):
            self.place = {0: tuple(state["0"])}

    shutil.copytree(V1 / "loader", tmp_path / "copy")
    options = {"epochs": 9, "callbacks": [fnn.EarlyStopping("loss", patience=2, min_delta=99)]}
    job = line(), lambda m, x: climb(m, x[:, None] * 1.0), optax.sgd(1.0), Loader()
    state, history = fit(*job, checkpoints=tmp_path / "copy", **options)
    assert (weight(state), history["step"]) == (18, [3, 6, 9])


def test_a_version_2_run_resumes(tmp_path):
    shutil.copytree(V1.with_name("v2") / "checkpoints", tmp_path / "copy")
    number, history = write.count(9, checkpoints=tmp_path / "copy")
    assert (number, history["step"], history["loss"]) == (123123, [3, 6], [2, 2])


def test_a_version_2_container_resumes_with_its_shared_file_and_its_tallies(tmp_path):
    folder = shutil.copytree(V1.with_name("v2") / "shared", tmp_path / "copy")
    assert container.shared_digest(fnn.Checkpoints(folder).listing()[0].path)
    state, (row,) = write.halve(4, checkpoints=folder)
    assert_identical(state, {"fixed": np.arange(8, dtype="f4"), "moving": np.float32([1 / 16])})
    assert (row["auc"], row["r2"]) == pytest.approx((11 / 16, 1 - 110 / 2))


def test_a_version_1_checkpoint_from_two_processes_opens():
    restored = fnn.Checkpoints(V1 / "sharded").restore()
    assert_identical(restored, {"w": np.arange(8, dtype=np.float32), "odd": np.ones(3, np.int32)})


def test_version_1_programs_show_their_weights_signature_and_text():
    frozen, training = (fnn.export.load(V1 / f"{n}.safetensors") for n in ("frozen", "training"))
    assert_identical(frozen.weights, {"params": write.PARAMS})
    assert frozen.signature()["main"]["inputs"]["inputs/0"] == "float32[batch,2]"
    assert training.signature()["startup"]["outputs"]["params/weight"] == "float32[2,1]"
    assert all("stablehlo.dot_general" in program.text() for program in (frozen, training))


def test_version_1_exports_with_free_axes_open():
    program = fnn.export.load(V1 / "free.safetensors")
    assert program.signature()["main"]["inputs"]["inputs/0"] == "float32[batch,time,2]"
    with pytest.raises(ValueError, match="time of at least 2"):
        program(np.ones((1, 1, 2)), scale=1.0)
    session = onnxruntime.InferenceSession(V1 / "free.onnx")
    (y,) = session.run(None, {"x": np.ones((1, 4, 2), "f4"), "scale": np.array(2, "f4")})
    assert y.tolist() == [[[12], [12]]]


@pytest.mark.slow
def test_a_version_1_run_folder_evaluates_and_resumes(tmp_path):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    measured = json.loads(python("-m", "fnn", "eval", run, "--json").stdout)
    assert measured["loss"] == pytest.approx(last["val_loss"], rel=1e-5)
    python("-m", "fnn", "train", run / "config.toml", "--resume", "--set", "train.epochs=3")
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[1]) == last


@pytest.mark.skipif("FNN_OLD_FILES" not in os.environ, reason="needs files from the oldest JAX")
def test_programs_written_under_the_oldest_jax_run():
    folder = Path(os.environ["FNN_OLD_FILES"])
    frozen, training = (
        fnn.export.load(folder / f"{n}.safetensors") for n in ("frozen", "training")
    )
    assert_close(frozen(np.float32([[1, 1], [0, 2], [0, 0]])), np.array([[6], [7], [3]]))
    state, metrics = training.main(training.startup().replace(params=write.PARAMS), write.BATCH)
    assert_close((metrics["loss"], state.params["bias"]), (20.5, np.array([3 - 0.25 * 9])))


@pytest.mark.parametrize("name", FILES)
def test_500_flips_and_truncations_give_the_original_or_a_clear_error(name, tmp_path):
    original = (V1 / f"{name}.safetensors").read_bytes()
    expected = container.read(V1 / f"{name}.safetensors")
    rng, path, refused = np.random.default_rng(0), tmp_path / "damaged", 0
    header = 8 + int.from_bytes(original[:8], "little")
    # Besides random ones, each bit of the first bytes, where the names of the metadata are.
    flips = [(i, 1 << bit) for i in range(40) for bit in range(8)]
    flips += [(rng.integers(n), rng.integers(1, 256)) for n in (header, len(original)) * 250]
    for damage in [*flips, *rng.integers(len(original), size=500)]:
        content = bytearray(original)
        if isinstance(damage, tuple):
            content[damage[0]] ^= damage[1]
        else:
            del content[damage:]
        path.write_bytes(content)
        try:
            got = container.read(path)
        except fnn.Error as error:
            refused += f"{path} is damaged" in str(error) or pytest.fail(str(error))
        else:
            assert (got.kind, got.info) == (expected.kind, expected.info)
            assert_identical(got.tree, expected.tree)
    assert refused > 1250


def test_version_1_files_with_float8_and_with_integer_keys_open():
    program = fnn.export.load(V1 / "labelled.safetensors")
    assert program.metadata["labels"] == {str(i): letter for i, letter in enumerate("abcdefghijk")}
    assert program.metadata["ids"] == {"9": 0, "10": 1}
    assert_identical(fnn.load(V1 / "float8.safetensors"), {"w": np.array([1, -2], "float8_e4m3fn")})


def test_typed_keys_and_metadata_open():
    program = fnn.export.load(V1 / "typed.safetensors")
    assert program.metadata == {1: (2, b"3")}
    assert program.weights == {0.5: 1, 2.0: 3}


def test_a_seed_keeps_its_order_of_ragged_batches():
    """The orders here and below were worked out in NumPy, from "Seeds" in docs/formats.md."""
    texts = [[1] * length for length in (1, 4, 2, 3, 6, 1, 5, 2, 4, 6, 3)]
    data = fnn.data.RaggedBatches((texts, np.arange(11)), 3, sizes=[2, 4, 6], shuffle=True, seed=7)
    assert [[rows.tolist() for _, rows in data.epoch(epoch)] for epoch in (0, 1)] == [
        [[0, 7, 2], [8, 4, 6], [10, 1, 3], [5, 9]],
        [[6, 9, 4], [0, 7, 10], [8, 1, 3], [2, 5]],
    ]


def test_a_seed_keeps_its_folds():
    classes = np.array([0, 1, 1, 0, 2, 1, 0, 1, 1, 2])
    assert folds_of(classes, 3, 7).tolist() == [2, 1, 2, 1, 0, 1, 0, 0, 0, 2]
    quantities = classes[:, None] * 1.5
    assert folds_of(quantities, 3, 7).tolist() == [1, 2, 0, 0, 2, 0, 0, 1, 1, 2]
