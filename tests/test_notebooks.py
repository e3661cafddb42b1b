import ast
import re

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def run(name, folder):
    """Execute a notebook in a real kernel. Returns all its outputs, and its printed text."""
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    nbclient.execute(notebook, cwd=str(folder), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 1
    return outputs, "".join(o.text for o in outputs if o.get("name") == "stdout")


def test_the_training_loop_learns_and_a_redefined_class_takes_effect(tmp_path):
    outputs, text = run("training-loop", tmp_path)
    assert float(re.findall(r"test accuracy ([\d.]+)%", text)[-1]) > 85
    assert re.search(r"epoch 6 .* val_accuracy", text)
    old, new = map(ast.literal_eval, re.findall(r"\{'loss.*", text))
    assert old["loss"] != new["loss"]
    assert outputs[-1].data["text/plain"].startswith("TrainState(step=700,")


@pytest.mark.pretrained
def test_fine_tuning_learns_and_changes_only_what_it_thaws(tmp_path):
    outputs, _ = run("fine-tuning", tmp_path)
    results = [o.data["text/plain"] for o in outputs if o.output_type == "execute_result"]
    assert results[-2] == "['fc', 'layer4']"
    assert ast.literal_eval(results[-1])["accuracy"] > 0.8
