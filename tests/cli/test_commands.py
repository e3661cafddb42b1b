import json
import shutil
import signal
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import fnn
from fnn.data.digits import BUNDLED
from fnn.ops import native
from tests.support import assert_close, assert_identical, python

SHORT = "train housing --out run --set train.epochs=2"


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.thorough
def test_mnist_trains_evaluates_predicts_and_exports(cli):
    assert python("-m", "fnn", "train", "mnist").stdout.startswith("runs/mnist: epoch 5")
    history = lines(Path("runs/mnist/metrics.jsonl").read_text())
    assert [(row["epoch"], row["step"]) for row in history] == [(i, 79 * i) for i in range(1, 6)]
    assert history[-1]["val_accuracy"] >= 0.96
    assert lines(cli("eval runs/mnist --json"))[0]["accuracy"] == history[-1]["val_accuracy"]

    images, labels = fnn.data.mnist_sample()[1]
    Image.fromarray(images[0, ..., 0]).save("seven.png")
    Image.fromarray(images[1, ..., 0]).resize((90, 90)).convert("RGB").save("two\x1b.jpg")
    Image.fromarray(255 - images[0, ..., 0]).save("paper.png")
    shown = cli("predict runs/mnist seven.png 'two\x1b.jpg'").splitlines()
    assert [line.split(" (")[0] for line in shown] == ["seven.png: 7", r"two\x1b.jpg: 2"]
    assert lines(cli("predict runs/mnist paper.png --invert --json"))[0]["label"] == 7
    assert "try --invert" in python("-m", "fnn", "predict", "runs/mnist", "paper.png").stderr

    cli("export runs/mnist cnn")
    hits = fnn.export.load("cnn")(images).argmax(1) == labels
    assert hits.mean() == pytest.approx(history[-1]["val_accuracy"])


@pytest.mark.slow
def test_housing_nears_least_squares_and_predicts_from_raw_rows(cli):
    cli("train housing --out run")
    (x, y), (test_x, _) = fnn.data.housing()
    best = np.linalg.lstsq(np.c_[np.float64(x), np.ones(405)], y)[1].item() / 405
    assert best < lines(Path("run/metrics.jsonl").read_text())[-1]["loss"] < 1.05 * best
    params = fnn.load("run/weights.safetensors")["params"]
    expected = (test_x - x.mean(0)) / x.std(0) @ params["weight"] + params["bias"]
    rows = lines(cli(f"predict run {BUNDLED / 'housing.csv'} --json"))[4::5]
    assert_close(np.array([[row["prediction"]] for row in rows]), expected)


@pytest.mark.slow
def test_line_finds_the_least_squares_line(cli):
    cli("train line")
    (x, y), params = fnn.data.line()[0], fnn.load("runs/line/weights.safetensors")["params"]
    found = np.array([params["weight"].item(), params["bias"].item()])
    assert_close(found, np.polyfit(x[:, 0], y[:, 0], 1), 1e-2)


def test_an_existing_run_is_replaced_only_when_asked(cli):
    cli(SHORT)
    Path("run/notes.txt").touch()
    before = Path("run/weights.safetensors").read_bytes()
    assert "--overwrite" in cli(SHORT, fails=True)
    cli(f"{SHORT} --overwrite --set optimizer.freeze=nothing", fails=True)
    assert Path("run/weights.safetensors").read_bytes() == before
    cli(f"{SHORT} --overwrite --set train.epochs=1")
    assert fnn.Checkpoints("run/checkpoints").steps() == [21]
    assert Path("run/notes.txt").exists()


@pytest.mark.slow
def test_the_resolved_config_reproduces_the_run(cli):
    cli(f"{SHORT} --set optimizer.name=adam --set train.seed=4")
    assert tomllib.loads(Path("run/config.toml").read_text())["train"]["seed"] == 4
    cli("train run/config.toml --out again")
    assert_identical(*(fnn.load(f"{run}/weights.safetensors") for run in ("run", "again")))


def test_resuming_with_another_setting_names_it(cli):
    cli(SHORT)
    message = cli(f"{SHORT} --resume --set optimizer.learning_rate=0.5", fails=True)
    assert "optimizer.learning_rate was 0.01, and now is 0.5" in message


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signalled_run_resumes_to_the_same_files(number, cli):
    command = "train line --set train.epochs=1000 --out"
    # A shell's background job would inherit an ignored SIGINT.
    code = "import signal; signal.signal(2, signal.default_int_handler); import fnn.__main__"
    arguments = [sys.executable, "-c", code, *command.split(), "run"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("epoch"))
        process.send_signal(number)
        assert process.stderr.read().endswith("with --resume to go on.\n")
    assert process.returncode == 128 + number
    assert "no weights yet" in cli("eval run", fails=True)
    python("-m", "fnn", *command.split(), "run", "--resume")
    python("-m", "fnn", *command.split(), "whole")
    for name in ("weights.safetensors", "metrics.jsonl"):
        assert Path("run", name).read_bytes() == Path("whole", name).read_bytes()


@pytest.mark.slow
def test_inspect_describes_everything_that_fnn_writes(cli):
    cli(f"{SHORT} --set optimizer.ema_decay=0.9")
    cli("export run frozen --averaged")
    cli("export run training --training")
    cli("export run text.mlir --text")
    assert "--overwrite" in cli("export run frozen", fails=True)
    assert cli("eval run") != cli("eval run --averaged")
    for path, expected in {
        "run": "000002-step-42.safetensors  epoch 2",
        "run/checkpoints": "2 checkpoints",
        "run/checkpoints/000001-step-21.safetensors": "opt_state/moving_average/weight",
        "run/weights.safetensors": "weights, checksum verified",
        "run/config.toml": "train.epochs = 2",
        "run/metrics.jsonl": '"val_loss"',
        "run/preprocessing.json": "LSTAT",
        "frozen": "inputs/0  float32[batch,13]",
        "training": "startup outputs:",
        "text.mlir": "stablehlo.dot_general",
    }.items():
        assert expected in cli(f"inspect {path}")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (
            "train minst",
            "neither a file nor a bundled config (housing, images, line, mnist, table). Did you",
        ),
        ("train mnist --set train.epoch=3", "'train.epoch'. Did you mean 'train.epochs'?"),
        ("train mnist --set epochs=3", "Did you mean 'train.epochs'?"),
        ("train mnist --set optimizer.name=adma", "Did you mean 'adam'?"),
        ("train mnist --set train.epochs=0", "train.epochs is '0', but should be greater than 0"),
        ("train mnist --set optimizer.learning_rate=nan", "finite"),
        ("train mnist --set optimizer.momentum=0.9", "momentum has no effect on adam"),
        ("train mnist --set train.epochs", "KEY=VALUE"),
        ("train mnist --set train.epochs.x=1", "epochs is a value"),
        ("train mnist --set data.path=x", "takes no path"),
        ("train mnist --set data.name=mnist --set data.path=absent", "train-images-idx3-ubyte"),
        ("train housing --set model.name=lenet", "needs 28x28 grey images"),
        ("train housing --set model.name=cnn", "needs images"),
        ("train housing --set model.name=mpl", "Did you mean 'mlp'?"),
        ("train housing --set model.name=mlp --set model.args.hiden=[8]", "'hiden'"),
        ("train housing --set model.name=absent:Net", "No module named 'absent'"),
        ("train housing --set model.name=os:system", "not a subclass of fnn.Module"),
        ("train housing --set train.objective=loss", "package.module:function"),
        ("train housing --set data.flip=true", "are for images"),
        ("train housing --set data.target=B", "target has no effect on housing"),
        ("train table", "needs data.path"),
        ("train table --set data.path=absent.csv", "data.target"),
        ("train table --set data.path=absent.csv --set data.target=y", "No such file"),
        ("train images --set data.path=absent", "not a folder"),
        ("train", "give a CONFIG, or --data"),
        ("train housing --set optimizer.name=rmsprop", "'adam_v1'.\n"),
        ("train housing --set model.pretrained=x/y", "either model.name or model.pretrained"),
        ("train housing --set model.freeze_backbone=true", "needs model.pretrained"),
        ("train housing --set train.class_weights=balanced", "this target is a quantity"),
        ("eval absent", "not a run folder"),
        ("predict absent x.png", "not a run folder"),
        ("inspect absent", "does not exist"),
    ],
)
def test_a_mistake_ends_in_one_short_line_and_writes_nothing(command, message, cli):
    error = cli(command, fails=True)
    assert message in error
    assert error.count("\n") == 1
    assert [*Path().iterdir()] == []


def test_divergence_names_the_step(cli):
    message = cli("train housing --set data.standardize=false", fails=True)
    assert message.splitlines()[-1].startswith("error: training diverged at step")


@pytest.mark.slow
def test_importing_fnn_loads_no_optional_or_command_line_library():
    code = "import optax, sys; before = {*sys.modules}; import fnn; print(*{*sys.modules} - before)"
    loaded = python("-c", code).stdout.split()
    assert not {"flax", "typer", "pydantic", "rich", "PIL", "torch", "filelock"} & {*loaded}
    assert not {"duckdb", "matplotlib", "tensorboard", "orbax"} & {*loaded}


def test_a_run_can_be_validated_stopped_and_ranked_by_steps(cli):
    keys = "validate_every=4", "epochs=99", "patience=1", "keep_best=true"
    cli(
        "train housing --out run --set optimizer.learning_rate=0.2 --set train."
        + " --set train.".join(keys)
    )
    rows = lines(Path("run/metrics.jsonl").read_text())
    assert [row["step"] for row in rows] == [*range(4, 4 * len(rows) + 1, 4)]
    assert rows[-1]["val_loss"] >= rows[-2]["val_loss"]
    assert lines(cli("eval run --best --json"))[0]["loss"] == pytest.approx(rows[-2]["val_loss"])


def test_the_version_names_the_kernels_and_training_says_once_when_they_are_missing(
    cli, monkeypatch
):
    assert f"CPU kernels: {native.choice().name or 'none'}" in cli("--version")
    monkeypatch.delenv(native.VARIABLE, raising=False)
    monkeypatch.setattr(native, "choice", lambda: native.Choice(None, "they were not built"))
    assert "none, since they were not built" in cli("--version")
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        errors = cli("train line --set train.epochs=2", errors=True)
    assert errors.count("they were not built") == (jax.default_backend() == "cpu")


@pytest.mark.slow
def test_a_command_keeps_its_compilations_for_the_next(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    command = "-m", "fnn", "train", "line", "--set", "train.epochs=1"
    python(*command, cwd=tmp_path, env={"FNN_CACHE": str(tmp_path / "cache")})
    assert [*(tmp_path / "cache/compiled").glob("jit_*")]


def test_a_resumed_run_keeps_the_checkpoints_that_it_was_told_to(cli):
    train = "train line --out run --set train.checkpoint_every=1"
    cli(f"{train} --set train.epochs=7 --set train.max_to_keep=50")
    cli(f"{train} --set train.epochs=8 --resume")
    assert len(fnn.Checkpoints("run/checkpoints").steps()) == 8


@pytest.mark.slow
def test_the_keys_for_a_gpus_arithmetic_reach_xla_and_stay_with_the_run(tmp_path):
    def compiled(*command):
        dump = tmp_path / command[0]
        env = {"XLA_FLAGS": f"--xla_dump_to={dump}", "JAX_ENABLE_COMPILATION_CACHE": "false"}
        python("-m", "fnn", *command, cwd=tmp_path, env=env)
        paths = *dump.glob("*.txt"), *dump.glob("*.debug_options")
        return "".join(path.read_text() for path in paths)

    keys = "train.deterministic=true", "train.tf32=false", "train.epochs=1", "data.on_device=false"
    trained = compiled("train", "housing", *(f"--set={key}" for key in keys))
    assert "xla_gpu_deterministic_ops: true" in trained
    assert "operand_precision={highest,highest}" in trained
    assert "operand_precision={highest,highest}" in compiled("eval", "runs/housing")
    shutil.rmtree(tmp_path / "train")
    resumed = compiled("train", "housing", "--resume", "--set=train.epochs=2")
    assert "xla_gpu_deterministic_ops: true" in resumed
    assert "operand_precision={highest,highest}" in resumed
    assert "on_device = false" in (tmp_path / "runs/housing/config.toml").read_text()
