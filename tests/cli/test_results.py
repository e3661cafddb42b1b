"""From an ordinary table or folder to scores, predictions and exports that agree."""

import csv
import json
import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
from PIL import Image
from sklearn import metrics

import fnn
from fnn.cli import config
from fnn.cli.ensemble import folds_of
from tests.support import KEY, ROOT, assert_close, assert_identical, normal

SMALL = "--set model.args.hidden=[8] --set optimizer.learning_rate=0.03"


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def write_pets(name, count, seed, first=1):
    """The kind follows from the weight and the fur. The rows' numbers give it away."""
    rng = np.random.default_rng(seed)
    kg, fur = rng.normal(size=count).round(2), rng.choice(["short", "long"], count)
    kinds = np.digitize(kg + (fur == "long") + rng.normal(size=count) / 4, [0, 1])
    with Path(name).open("w", newline="") as file:
        (writer := csv.writer(file)).writerow(["pet id", "kg", "fur", "kind"])
        for number, i in enumerate(np.argsort(kinds), first):
            writer.writerow(
                [number, kg[i] if i % 9 else "NA", fur[i], ["=ant", "bee", "cat"][kinds[i]]]
            )
    return np.sort(kinds)


@pytest.mark.slow
def test_an_ordinary_table_trains_and_every_command_agrees(cli):
    kinds = write_pets("train.csv", 160, 0)
    said = cli(f"train --data train.csv --target kind --out run {SMALL}", errors=True)
    for part in "kg (18 missing)", "fur (2 values)", "left out: pet id", "data.task=regression":
        assert part in " ".join(said.split())
    assert max(map(len, said.splitlines())) <= 80
    assert "warning" not in said
    history = lines(Path("run/metrics.jsonl").read_text())
    best = min(history, key=lambda row: row["val_loss"])
    assert history[-1]["epoch"] == best["epoch"] + 15
    assert lines(cli("eval run --json"))[0]["loss"] == pytest.approx(best["val_loss"])

    # Each row is judged by the network that left it out, and new rows by the mean of all.
    encoder = fnn.data.TableEncoder.load("run/preprocessing.json")
    stored, codes = (
        json.loads(Path("run/preprocessing.json").read_text()),
        encoder.read("train.csv"),
    )
    x = 3 * np.tanh((encoder(codes) - stored["offset"]) / stored["scale"] / 3)
    first, last = fnn.load("run/weights.safetensors")["params"]["layers"].values()
    hidden = np.maximum(x @ first["weight"] + first["bias"][:, None], 0)
    each = jax.nn.softmax(hidden @ last["weight"] + last["bias"][:, None])
    held_out = each[folds_of(kinds, 5, 0), np.arange(160), kinds]
    assert -np.log(held_out).mean() == pytest.approx(best["val_loss"], 1e-4)
    found = lines(cli("predict run train.csv --json"))
    assert_close(np.array([[*row["probabilities"].values()] for row in found]), each.mean(0))
    cli("export run model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    assert_close(np.exp(session.run(None, {"input": codes})[0]), each.mean(0))
    assert "accuracy on 160 training examples" in cli("export run small.onnx --int8")
    rules = json.loads(session.get_modelmeta().custom_metadata_map["encoding"])
    assert (rules["fur"]["categories"], rules["kg"]["missing"]) == (["long", "short"], "NaN")

    truth = write_pets("test.csv", 90, 1, first=5000)
    cli("predict run test.csv --out found.csv")
    header, *rows = csv.reader(Path("found.csv").read_text().splitlines())
    assert header[:3] == ["pet id", "prediction", "probability of =ant"]
    assert [row[0] for row in rows] == [*map(str, range(5000, 5090))]
    assert {row[1] for row in rows} == {"'=ant", "bee", "cat"}
    shares = np.float64([row[2:] for row in rows])
    (scores,), guesses = lines(cli("eval run test.csv --json")), shares.argmax(1)
    assert scores["accuracy"] == pytest.approx(np.mean(guesses == truth))
    assert scores["accuracy"] > 0.7
    assert scores["f1"] == pytest.approx(metrics.f1_score(truth, guesses, average="macro"))
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(truth, shares, multi_class="ovr"))
    assert scores["confusion"] == metrics.confusion_matrix(truth, guesses).tolist()
    assert scores["baseline"]["accuracy"] == np.bincount(truth).max() / 90
    assert Path("run/evaluation.png").read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in cli("predict run test.csv --out found.csv", fails=True)

    Path("more.csv").write_text(Path("test.csv").read_text() + "1,0.5,long,dog\n")
    with pytest.raises(UserWarning, match=r"not trained on \['dog'\]"):
        cli("eval run more.csv")
    with warnings.catch_warnings(action="ignore"):
        assert f"accuracy {(guesses == truth).sum() / 91:.4g}" in cli("eval run more.csv")


@pytest.mark.slow
def test_regression_scores_a_warning_and_a_comparison(cli):
    x, y = normal(60), normal(60, seed=1)
    Path("t.csv").write_text("x,y\n" + "".join(f"{a},{b}\n" for a, b in zip(x, y, strict=True)))
    command = "train table --data t.csv --target y --set model.name=linear --set train.epochs=2"
    assert "does not beat the trivial baseline" in cli(f"{command} --out a", errors=True)
    found = [row["prediction"] for row in lines(cli("predict a t.csv --json"))]
    (scores,) = lines(cli("eval a t.csv --json"))
    assert [
        scores["rmse"],
        scores["mae"],
        scores["r2"],
        scores["baseline"]["rmse"],
    ] == pytest.approx(
        [
            metrics.root_mean_squared_error(y, found),
            metrics.mean_absolute_error(y, found),
            metrics.r2_score(y, found),
            y.std(),
        ],
        1e-4,
    )
    cli(f"{command} --out b --set optimizer.learning_rate=0.1")
    a, b = lines(cli("compare a b --json"))
    assert (a["settings"], b["settings"]) == (
        {"optimizer.learning_rate": 0.003},
        {"optimizer.learning_rate": 0.1},
    )
    assert b["val_loss"] == pytest.approx(lines(cli("eval b --json"))[0]["loss"])
    assert cli("compare a b").splitlines()[-1].split() == [
        "optimizer.learning_rate",
        "0.003",
        "0.1",
    ]
    cli(f"{command} --out c --set data.seed=1")
    with pytest.raises(UserWarning, match="not validated on the same examples"):
        cli("compare a c")


@pytest.mark.slow
def test_an_ensemble_with_class_weights_and_a_schedule_resumes_by_its_folder(cli):
    write_pets("t.csv", 70, 0)
    command = f"train --data t.csv --target kind {SMALL} --set train.class_weights=balanced "
    command += "--set optimizer.schedule.name=cosine --set optimizer.schedule.warmup_steps=2"
    cli(f"{command} --set train.epochs=4 --out whole")
    cli(
        f"{command} --set train.epochs=4 --out run --set optimizer.schedule.decay_steps=10 "
        "--set train.max_steps=5"
    )
    assert "--resume" in cli("train run", fails=True)
    cli("train run --resume --set train.max_steps=")
    assert_identical(*(fnn.load(f"{run}/weights.safetensors") for run in ("run", "whole")))
    rates = [row["learning_rate"] for row in lines(Path("run/metrics.jsonl").read_text())]
    assert rates[-1] == pytest.approx(0.015 * (1 + np.cos(np.pi * 9 / 10)), 1e-4)

    assert "rate is 0 from step 12" in cli("train run --resume --set train.epochs=5", errors=True)

    keys = "data.features=fur", "model.name=linear", "data.validation=0", "train.batch_size=99"
    keys += "optimizer.learning_rate=0.2", "train.epochs=150", "train.class_weights.cat=3"
    cli(f"train --data t.csv --target kind --out constant --set {' --set '.join(keys)}")
    table = fnn.data.read_table("t.csv", "kind", features="fur")
    counts = np.bincount(table.targets[table.inputs[:, 0] == table.inputs[-1, 0]]) * [1, 1, 3]
    shares = lines(cli("predict constant t.csv --json"))[-1]["probabilities"].values()
    assert [*shares] == pytest.approx(counts / counts.sum(), abs=0.01)


@pytest.mark.slow
def test_a_table_run_of_the_first_format_keeps_its_row_number_and_resumes(cli):
    shutil.copytree(ROOT / "tests/fixtures/v1/table", ".", dirs_exist_ok=True)
    expected = lines(Path("predictions.jsonl").read_text())
    found = lines(cli("predict run t.csv --json"))
    for old, new in zip(expected, found, strict=True):
        assert (new["class"], new["probability"]) == (
            old["class"],
            pytest.approx(old["probability"], 1e-4),
        )
    cli("train table --out run --data t.csv --target y --resume --set train.epochs=3")
    last = lines(Path("run/metrics.jsonl").read_text())[-1]
    assert (last["epoch"], lines(cli("eval run --json"))[0]["loss"]) == (
        3,
        pytest.approx(last["val_loss"]),
    )


def test_a_table_run_of_the_second_format_predicts(cli):
    shutil.copytree(ROOT / "tests/fixtures/v2/table", ".", dirs_exist_ok=True)
    expected = [row["probabilities"] for row in lines(Path("predictions.jsonl").read_text())]
    assert_close([row["probabilities"] for row in lines(cli("predict run t.csv --json"))], expected)


def test_a_bundled_choice_gives_way_to_a_setting_that_it_does_not_go_with():
    def read(name, *settings):
        return config.read(config.locate(name), ["data.path=x", *settings])

    assert read("table", "data.target=y", "model.name=mlp").model.ensemble == 5
    assert read("table", "data.target=y", "train.objective=a:b").model.ensemble is None
    assert read("table", "data.target=y", "data.validation=0.0").train.epochs == 50
    assert read("images", "model.pretrained=a/b", "train.epochs=2").train.epochs == 2


def write_photos(folder, count):
    rng = np.random.default_rng(count)
    for i, (name, colour) in enumerate([("red", (200, 0, 0)), ("blue", (0, 0, 200))] * count):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 50, (*rng.integers(9, 30, 2), 3)) + colour
        Image.fromarray(np.uint8(pixels)).save(f"{folder}/{name}/{i}.png")


@pytest.mark.slow
def test_split_folders_train_alike_held_or_streamed(cli):
    for split, count in ("train", 9), ("val", 3), ("test", 2):
        write_photos(f"photos/{split}", count)
    command = (
        "train --data photos --set model.name=linear --set train.epochs=3 --set train.batch_size=4"
    )
    assert "18 examples of size 32x32x3, and 6 held out" in cli(
        f"{command} --out held", errors=True
    )
    cli(f"{command} --out streamed --set data.stream=true")
    assert_close(*(fnn.load(f"{run}/weights.safetensors") for run in ("held", "streamed")))
    shutil.rmtree("photos/test/blue")
    assert lines(cli("eval streamed photos/test --json"))[0]["confusion"] == [[0, 0], [0, 2]]
    found = lines(cli("predict held photos/val --json"))
    assert [row["class"] for row in found] == [Path(row["file"]).parent.name for row in found]
    assert len(found) == 6


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [True, False])
def test_a_pretrained_model_is_fine_tuned_with_its_own_preprocessing(frozen, cli):
    inputs = {
        "input_size": [3, 12, 12],
        "crop_pct": 0.75,
        "mean": [0.1, 0.2, 0.3],
        "std": [0.5, 0.4, 0.3],
    }
    Path("hub").mkdir()
    resnet = fnn.models.ResNet(18, 3)
    fnn.models.save_pretrained("hub", resnet, before := resnet.init(KEY), resnet.init_buffers())
    described = json.loads(Path("hub/config.json").read_text()) | {"pretrained_cfg": inputs}
    Path("hub/config.json").write_text(json.dumps(described))
    write_photos("photos", 5)
    cli(
        f"train --data photos --out run --set model.pretrained=hub --set train.epochs=1 "
        f"--set model.freeze_backbone={frozen}"
    )
    files, prepare = sorted(Path("photos").glob("*/*")), fnn.models.preprocessor("hub")
    shutil.rmtree("hub")
    weights = fnn.load("run/weights.safetensors")
    moved = abs(weights["params"]["conv1"]["weight"] - before["conv1"]["weight"]).max()
    assert moved == pytest.approx(0 if frozen else 3e-3 * 0.02, 0.01)
    assert weights["buffers"]["bn1"]["mean"].any() != frozen
    logits = fnn.predict(
        fnn.models.ResNet(18, 2), weights["params"], weights["buffers"], prepare(files)
    )
    found = [[*row["probabilities"].values()] for row in lines(cli("predict run photos --json"))]
    assert_close(np.array(found), jax.nn.softmax(logits), 1e-4)


def test_help_has_examples_and_is_not_cut_off(cli):
    for command in "", "train", "eval", "predict", "compare", "export", "inspect":
        shown = cli(f"{command} --help")
        assert f"\n    fnn {command}" in shown
        assert max(map(len, shown.splitlines())) <= 80
        assert not any(line.endswith("...") and "Usage" not in line for line in shown.splitlines())
