import json
import re

import numpy as np
import onnxruntime
import pytest

import fnn


def opened(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


@pytest.mark.slow
def test_a_table_run_takes_raw_rows_and_inspect_reads_it(cli, tmp_path):
    rows = np.float32(np.random.default_rng(0).normal(size=(60, 2)) * [1000, 0.01] + [5e4, 0])
    lines = (f"{a},{b},{a / 100 + b * 500}\n" for a, b in rows)
    (tmp_path / "t.csv").write_text("big,small,y\n" + "".join(lines))
    cli("train --data t.csv --target y --set train.epochs=9 --set model.args.hidden=[8]")
    lines = cli("predict runs/table t.csv --json").splitlines()
    expected = np.c_[[json.loads(line)["prediction"] for line in lines]]
    cli("export runs/table t.onnx")
    np.testing.assert_allclose(
        opened("t.onnx").run(["prediction"], {"input": rows})[0], expected, 1e-5
    )
    assert re.search(
        r'columns: \["big", "small"\].*input  float32\[batch,2\]', cli("inspect t.onnx"), re.S
    )

    assert "RMSE on 60 training examples" in cli("export runs/table small.ONNX --int8")
    small = opened("small.ONNX").run(None, {"input": rows})[0]
    assert abs(small - expected).max() < 0.1 * expected.std()
    assert "in int8" in cli("inspect small.ONNX")

    assert "ends in .onnx" in cli("export runs/table t.safetensors --int8", fails=True)
    assert "for programs" in cli("export runs/table u.onnx --training", fails=True)
    whole = (tmp_path / "t.onnx").read_bytes()
    for damaged in b"", whole[:-900], b"name,age\nTom,4\n":
        (tmp_path / "t.onnx").write_bytes(damaged)
        assert "no valid ONNX model" in cli("inspect t.onnx", fails=True)


@pytest.mark.slow
def test_the_digit_classifier_loses_at_most_three_tenths_of_a_point_in_int8(cli):
    cli("train mnist")
    accuracy = json.loads(cli("eval runs/mnist --json"))["accuracy"]
    printed = re.findall(r"0\.\d{4}", cli("export runs/mnist digits.onnx --int8"))
    (_, (images, labels)), session = fnn.data.mnist_sample(), opened("digits.onnx")
    after = np.mean(session.run(["logits"], {"input": np.float32(images)})[0].argmax(1) == labels)
    assert [*map(float, printed)] == pytest.approx([accuracy, after], abs=1e-4)
    assert after >= accuracy - 0.003
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == [*"0123456789"]
