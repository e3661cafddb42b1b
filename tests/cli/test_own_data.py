import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fnn
from tests.support import assert_close, assert_identical, blobs, normal, python

TABLE = "train table --out run --set data.path=t.csv --set data.target=y"


def predictions(text, key):
    return [json.loads(line)[key] for line in text.splitlines()]


def write_table(name, **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


@pytest.mark.slow
def test_a_regression_reports_predicts_and_exports_in_the_units_of_its_target(cli):
    x = normal(200, 2) * np.float32([1000, 0.01])
    y = 3e5 + x @ [50, -2e6] + 1000 * normal(200)
    write_table("t.csv", a=x[:, 0], b=x[:, 1], y=y)
    cli(
        f"{TABLE} --set model.name=linear --set optimizer.name=sgd "
        "--set optimizer.learning_rate=0.1"
    )
    write_table("new.csv", note=["x"] * 200, B=x[:, 1], A=x[:, 0])
    found = np.array(predictions(cli("predict run new.csv --json"), "prediction"))
    assert np.std(found - y) == pytest.approx(1000, rel=0.15)
    held = fnn.data.split(np.arange(200), 0.2)[1]
    loss = predictions(cli("eval run --json"), "loss")[0]
    assert loss == pytest.approx(np.mean((found - y)[held] ** 2), rel=1e-3)
    cli("export run frozen")
    assert_close(fnn.export.load("frozen")(x)[:, 0], found)
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")

    write_table("t.csv", a=x[::-1, 0], b=x[::-1, 1], y=y[::-1])
    with pytest.raises(UserWarning, match="the data has changed"):
        cli("eval run")


@pytest.mark.slow
def test_text_labels_are_learnt_and_printed(cli):
    x, y = blobs(300)
    names = np.array(["oak", "élm", "fir\x1b[2J"])[y]
    write_table("t.csv", a=x[:, 0], b=x[:, 1], c=x[:, 2], y=names)
    cli(f"{TABLE} --set train.epochs=10 --set train.tensorboard=true")
    assert np.mean(predictions(cli("predict run t.csv --json"), "class") == names) > 0.9
    assert r": fir\x1b[2J (" in cli("predict run t.csv")
    assert len([*Path("run/tensorboard").iterdir()]) == 1


@pytest.mark.slow
def test_an_image_folder_trains_with_augmentation_resumes_and_predicts(cli):
    rng = np.random.default_rng(0)
    for i, (name, colour) in enumerate([("red", (200, 0, 0)), ("blue", (0, 0, 200))] * 20):
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 50, (*rng.integers(9, 30, 2), 3)) + colour
        Image.fromarray(np.uint8(pixels)).save(f"photos/{name}/{i}.JPG")
    plain = "train images --set data.path=photos --set data.shape=[8,8,3] --set train.epochs=8"
    command = f"{plain} --set data.crop=1 --set data.flip=true"
    cli(f"{command} --out whole")
    cli(f"{command} --out run --set train.max_steps=3")
    cli(f"{command} --out run --resume")
    assert_identical(*(fnn.load(f"{run}/weights.safetensors") for run in ("run", "whole")))
    shown = cli("predict run photos/red/0.JPG photos/blue/1.JPG --json")
    assert predictions(shown, "class") == ["red", "blue"]
    cli(f"{plain} --out plain")
    first = [
        predictions(Path(run, "metrics.jsonl").read_text(), "loss")[0] for run in ("plain", "run")
    ]
    assert first[0] != first[1]


@pytest.mark.slow
def test_arrays_train_alike_from_npz_and_from_mapped_npy(cli):
    x, y = blobs(200)
    np.savez("data.npz", x=x, y=y)
    np.save("x.npy", x)
    np.save("y.npy", y)
    command = "train table --set data.name=arrays --set train.epochs=10 --set data.path="
    cli(f"{command}data.npz --set data.inputs=x --set data.target=y --out packed")
    cli(f"{command}x.npy --set data.target_path=y.npy --out mapped")
    assert_close(*(fnn.load(f"{run}/weights.safetensors") for run in ("packed", "mapped")), 1e-4)
    assert np.mean(predictions(cli("predict mapped x.npy --json"), "label") == y) > 0.8
    assert "expected examples of shape (4,)" in cli("predict mapped y.npy", fails=True)


OWN = """
import fnn

class Net(fnn.Module):
    def __init__(self, outputs):
        self.mine = fnn.nn.Linear(13, outputs)

    def __call__(self, x):
        return self.mine(x)

def objective(model, batch):
    return {"loss": fnn.losses.absolute_error(model(batch[0]), batch[1]), "own": 7.0}
"""


@pytest.mark.slow
def test_a_config_names_a_model_and_an_objective_in_the_working_folder(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("lab").mkdir()
    Path("lab/nets.py").write_text(OWN)
    command = "train housing --out run --set train.epochs=2 --set model.name=lab.nets:Net"
    assert "'outputs'" in cli(command, fails=True)
    assert "must return shape (batch, 1)" in cli(
        f"{command} --set model.args.outputs=2", fails=True
    )
    cli(f"{command} --set model.args.outputs=1 --set train.objective=lab.nets:objective")
    assert [*fnn.load("run/weights.safetensors")["params"]] == ["mine"]
    assert predictions(cli("eval run --json"), "own") == [7]


@pytest.mark.slow
def test_the_best_epoch_can_be_used_and_old_weights_are_never_passed_off_or_lost(cli):
    write_table("t.csv", a=normal(40), y=normal(41)[1:] ** 2)
    command = f"{TABLE} --set optimizer.learning_rate=0.1 --set train.keep_best=true"
    command += " --set model.ensemble=1 --set model.args={} --set data.clip= --set train.use_best="
    cli(f"{command} --set train.epochs=8")
    losses = predictions(Path("run/metrics.jsonl").read_text(), "val_loss")
    assert min(losses) < 0.99 * losses[-1]
    assert predictions(cli("eval run --json --best"), "loss") == [pytest.approx(min(losses))]

    weights = Path("run/weights.safetensors").read_bytes()
    cli(f"{command} --set train.epochs=9 --resume")
    Path("run/weights.safetensors").write_bytes(weights)  # as an interrupted run leaves them
    with pytest.raises(UserWarning, match="of step 8, and the run has since gone on to step 9"):
        cli("eval run")
    shutil.rmtree("run/checkpoints")
    assert "weights but no checkpoint" in cli(f"{command} --resume", fails=True)


@pytest.mark.slow
def test_fractions_are_not_cut_off_for_a_model_of_whole_numbers(cli):
    np.savez("d.npz", x=np.arange(20).reshape(10, 2), y=normal(10))
    data = "--set data.name=arrays --set data.path=d.npz --set data.inputs=x --set data.target=y"
    cli(f"train table --out run {data} --set data.standardize=false --set train.epochs=1")
    np.save("new.npy", [[1.9, 1.9]])
    assert "has fractions" in cli("predict run new.npy", fails=True)


@pytest.mark.slow
def test_results_and_programs_say_which_rows_columns_and_classes_they_mean(cli):
    write_table("t.csv", a=normal(40), b=normal(40) ** 2, y=["no", "yes"] * 20)
    cli(f"{TABLE} --set train.epochs=1")
    Path("new.csv").write_text("b,a\n1,2\n,\n3,4\n")
    assert predictions(cli("predict run new.csv --json"), "row") == [2, 4]
    cli("export run frozen")
    program = fnn.export.load("frozen")
    assert program.metadata == {"columns": ["a", "b"], "classes": ["no", "yes"]}
    assert_identical(program(np.array([[2, 1]])), program(np.array([[2.0, 1.0]])))
    with pytest.raises(ValueError, match="add a batch axis"):
        program(np.ones(2))


@pytest.mark.slow
def test_output_survives_a_terminal_that_is_not_utf8(tmp_path):
    fnn.save(tmp_path / "w", {"猫": np.ones(1)})
    shown = python("-m", "fnn", "inspect", tmp_path / "w", env={"PYTHONIOENCODING": "latin-1"})
    assert "\\u732b" in shown.stdout


@pytest.mark.slow
def test_a_run_on_byte_arrays_of_four_channels_evaluates_and_predicts(cli):
    np.savez("d.npz", x=np.zeros((10, 2, 2, 4), "u1"), y=np.arange(10) % 2)
    np.save("new.npy", np.zeros((3, 2, 2, 4), "u1"))
    cli(f"{TABLE} --set data.name=arrays --set data.path=d.npz --set data.inputs=x")
    assert predictions(cli("eval run --json"), "examples") == [2]
    assert predictions(cli("predict run new.npy --json"), "row") == [1, 2, 3]
