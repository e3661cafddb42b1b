import re

import numpy as np
import pytest

import fnn
from tests.support import ROOT, python

pytestmark = pytest.mark.slow


def run(name, *arguments, cwd):
    return python(ROOT / f"examples/{name}.py", *arguments, cwd=cwd).stdout


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", text)]


def test_mnist(tmp_path):
    trained, classified = run("mnist", "--epochs", 1, cwd=tmp_path).splitlines()
    assert numbers(trained)[1] > 88
    assert classified.endswith("shows a 7")


def test_housing(tmp_path):
    x, y = fnn.data.housing()[0]
    best = np.linalg.lstsq(np.c_[np.float64(x), np.ones(405)], y)[1].item() / 405
    assert numbers(run("housing", cwd=tmp_path))[0] == pytest.approx(best, rel=0.02)


def test_line(tmp_path):
    x, y = fnn.data.line()[0]
    expected = np.polyfit(x[:, 0], y[:, 0], 1)
    assert numbers(run("line", cwd=tmp_path))[:2] == pytest.approx(expected, abs=1e-3)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 60)
    return tmp_path / "text"


def test_char_gpt(text, tmp_path):
    sizes = "--steps", 200, "--context", 24, "--width", 32, "--depth", 1
    loss, sample = run("char_gpt", text, *sizes, cwd=tmp_path).splitlines()
    assert numbers(loss)[0] < 0.5
    assert sample.startswith("the quick brown")


def test_vae(tmp_path):
    assert (
        numbers(run("vae", "--epochs", 2, cwd=tmp_path))[0] < 200
    )  # a blur of all digits gets 200
    assert (tmp_path / "vae-samples.png").exists()


def test_gan(tmp_path):
    distance = numbers(run("gan", "--steps", 3000, cwd=tmp_path))[0]
    assert distance < 0.3  # the mean of all digits gets 0.39
    assert (tmp_path / "gan-samples.png").exists()


def test_diffusion(tmp_path):
    _, distance = numbers(run("diffusion", "--steps", 300, "--width", 16, cwd=tmp_path))
    assert distance < 0.25  # the mean of all digits gets 0.39
    assert (tmp_path / "diffusion-samples.png").exists()


def test_experts(text, tmp_path):
    sizes = "--steps", 200, "--context", 24, "--width", 32
    perplexity, busiest = numbers(run("experts", text, *sizes, cwd=tmp_path))
    assert perplexity < 1.5
    assert busiest < 0.35  # 0.25 is even


@pytest.fixture
def table(tmp_path):
    rng, lines = np.random.default_rng(0), ["text,label"]
    for label in rng.choice(["dull", "fine", "superb"], 400, p=[0.7, 0.2, 0.1]):
        words = [label, *rng.choice(["a", "film", "was", "the", "plot"], rng.integers(30))]
        lines.append(f"{' '.join(rng.permutation(words))},{label}")
    (tmp_path / "table.csv").write_text("\n".join(lines))
    return tmp_path / "table.csv"


@pytest.mark.pretrained
def test_finetune_encoder(table, tmp_path):
    assert numbers(run("finetune_encoder", table, "--epochs", 2, cwd=tmp_path))[0] > 0.9
    assert fnn.models.pretrained(tmp_path / "runs/encoder")[0].head.out_features == 3


def test_text_classifier(table, tmp_path):
    first = run("text_classifier", table, "--width", 16, cwd=tmp_path).splitlines()[0]
    assert numbers(first)[0] > 0.95
    assert int(first.split()[-1]) < 50


def test_mean_teacher(tmp_path):
    assert min(numbers(run("mean_teacher", "--steps", 500, cwd=tmp_path))) > 0.75


def test_ensemble(tmp_path):
    alone, together = numbers(run("ensemble", "--members", 4, "--epochs", 1, cwd=tmp_path))
    assert 0.8 < alone < together


@pytest.mark.pretrained
def test_finetune_resnet(tmp_path):
    assert numbers(run("finetune_resnet", "--examples", 400, "--epochs", 3, cwd=tmp_path))[-1] > 0.6


@pytest.mark.pretrained
def test_lora_smollm(text, tmp_path):
    before, after = numbers(run("lora_smollm", text, "--steps", 10, "--length", 16, cwd=tmp_path))[
        :2
    ]
    assert after < 0.8 * before
    assert (tmp_path / "runs/lora.safetensors").stat().st_size < 2 * 10**6
