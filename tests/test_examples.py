import re

import numpy as np
import pytest

import fnn
from tests.support import ROOT, python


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
