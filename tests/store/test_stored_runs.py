"""The files of `tests.fixtures.write_runs` open, and give the results stored beside them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import fnn
from fnn.cli.commands import main
from tests.fixtures import write_runs
from tests.support import ROOT, SLACK, assert_close, assert_identical

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Works in a copy of a stored folder."""
    return lambda name: monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / "copy"))


@pytest.fixture
def cli(capsys):
    def run(command):
        with pytest.raises(SystemExit) as stop:
            main(command.split())
        out, err = capsys.readouterr()
        assert not stop.value.code, err
        return out

    return run


def lines(text):
    return [*map(json.loads, text.splitlines())]


def stored(name):
    return lines(Path(name).read_text())


def assert_goes_on_as_stored(history):
    for row, old in zip(history, stored("resumed.jsonl"), strict=True):
        assert {key: row[key] for key in old} == pytest.approx(old, rel=1e-4 * SLACK)


def test_a_version_1_encoder_reads_units_dates_and_decimal_commas(tmp_path):
    encoder = fnn.data.TableEncoder.load(FIXTURES / "v1/encoder/encoder.json")
    assert (encoder.missing, encoder.decimal, encoder.delimiter) == (("k.A.",), ",", ";")
    assert encoder.features == (
        *("price", "price is missing", "share", "sold"),
        *(f"{f}(sold in its {cycle})" for cycle in ("year", "week") for f in ("sin", "cos")),
        *("shop=north", "shop=south", "open"),
    )
    # These rows settle neither the decimal mark nor the order of the dates.
    rows = "1,125 €;15%;05/04/2021;south;yes\nk.A.;8%;01/02/2022;north;no\n"
    (tmp_path / "new.csv").write_text(f"price;share;sold;shop;open\n{rows}", encoding="utf-8")
    codes = encoder.read(tmp_path / "new.csv")
    expected = [[1.125, 0.15, 18722, 1, 1], [np.nan, 0.08, 19024, 0, 0]]
    np.testing.assert_array_equal(codes, np.float32(expected))
    turns = 2 * np.pi * np.array([[18722], [19024]]) / [365.2425, 7]
    cycles = np.stack([np.sin(turns), np.cos(turns)], -1).reshape(2, 4)
    plain = [[1.125, 0, 0.15, 18722], [3, 1, 0.08, 19024]]
    expected = np.hstack([plain, cycles, [[0, 1, 1], [1, 0, 0]]])
    np.testing.assert_allclose(encoder(codes), expected, atol=1e-4)


@pytest.mark.parametrize(("name", "inputs"), [("ensemble", "t.csv"), ("images", "photos")])
def test_a_version_2_run_folder_predicts(name, inputs, enter, cli):
    enter(f"v2/{name}")
    found, expected = lines(cli(f"predict run {inputs} --json")), stored("predictions.jsonl")
    assert_close(*([row["probabilities"] for row in rows] for rows in (found, expected)))


@pytest.mark.slow
def test_a_version_2_ensemble_evaluates_its_best_checkpoint(enter, cli):
    enter("v2/ensemble")
    Path("run/weights.safetensors").unlink()  # it has the same weights
    scores = json.loads(cli("eval run --best --json"))
    assert (scores["loss"], scores["accuracy"]) == pytest.approx((0.822546, 0.5), 1e-5 * SLACK)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "epochs", "last"), [("ensemble", 6, "000006-step-12"), ("images", 3, "000003-step-3")]
)
def test_a_version_2_run_folder_resumes(name, epochs, last, enter, cli):
    enter(f"v2/{name}")
    cli(f"train run --resume --set train.epochs={epochs}")
    assert_goes_on_as_stored(stored("run/metrics.jsonl"))
    # A run that began anew would have the same history, and higher serial numbers.
    assert max(Path("run/checkpoints").glob("*.safetensors")).stem == last


def test_a_stored_pretrained_folder_loads_and_is_saved_as_it_was(tmp_path):
    folder = FIXTURES / "v2/images/run/pretrained"
    fnn.models.save_pretrained(tmp_path, *fnn.models.pretrained(folder))
    assert_identical(
        *(safetensors.numpy.load_file(f / "model.safetensors") for f in (tmp_path, folder))
    )
    new, old = (json.loads((f / "config.json").read_text()) for f in (tmp_path, folder))
    assert new | old == new
    inputs = fnn.models.preprocessor(folder)(np.full((3, 5, 3), 255, np.uint8))
    assert_close(inputs, np.broadcast_to([0.6 / 0.2, 0.5 / 0.25, 0.4 / 0.3], (1, 8, 8, 3)))


@pytest.mark.slow
def test_a_checkpoint_with_groups_copies_a_plateau_and_parametrizations_resumes(enter):
    enter("v2/optimizers")
    steps = []
    callbacks = [lambda run: steps.append(run.step)]
    _, history = write_runs.tune(7, checkpoints="checkpoints", callbacks=callbacks)
    assert steps == [5, 6, 7]
    assert_goes_on_as_stored(history)
