"""What `outsider.py` builds does what fnn's own does.

Its layers are also rows of `nn/test_contract.py` and `nn/test_against_torch.py`.
"""

import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import matthews_corrcoef

import fnn
from fnn import nn
from tests import outsider
from tests.support import KEY, ROOT, Custom, assert_identical, normal
from tests.train.toys import fit


@pytest.mark.parametrize(
    "path", [ROOT / "tests/outsider.py", *sorted(ROOT.glob("examples/*.py"))], ids=lambda p: p.name
)
def test_it_and_the_examples_use_public_names_alone(path):
    text = path.read_text()
    assert not re.search(r"from fnn\.|import fnn\.|\._[a-z]", text)
    for first, second in re.findall(r"\bfnn\.(\w+)(?:\.(\w+))?", text):
        assert first in fnn.__all__
        assert not second or second in getattr(getattr(fnn, first), "__all__", [second])
    assert text.count("\n") < 100


@pytest.mark.thorough
def test_its_metric_and_callback_hold_on_devices_in_parts_and_across_a_resume(tmp_path):
    x = normal(45, 4)
    y = np.int32(x[:, 0] + x[:, 1] * x[:, 2] > 0)
    model, data = nn.Linear(4, 2), fnn.data.Batches((x, y), 16)
    objective = fnn.supervised(fnn.losses.cross_entropy, mcc=outsider.matthews)

    def run(callback, **options):
        options |= {"placement": fnn.parallel.data_parallel("cpu"), "microbatches": 3}
        return fit(
            model,
            objective,
            optax.sgd(0.3),
            data,
            epochs=40,
            validation=data,
            callbacks=[callback],
            **options,
        )

    state, history = run(fnn.EarlyStopping("val_mcc", mode="max", patience=3))
    expected = matthews_corrcoef(y, np.argmax(model.apply(state.params, x), 1))
    assert (history[-1]["val_mcc"], len(history) < 40) == (pytest.approx(expected), True)
    run(outsider.Patience("val_mcc", 3), checkpoints=tmp_path, max_steps=int(state.step) - 2)
    resumed = run(outsider.Patience("val_mcc", 3), checkpoints=tmp_path)
    assert_identical(resumed[0], state)
    assert resumed[1] == history
    with pytest.raises(fnn.ArgumentError, match="Did you mean 'val_mcc'"):
        run(outsider.Patience("val_mc", 3))


def test_a_method_and_a_kept_weight_follow_the_precision_policy():
    class Coder(fnn.Module):
        def __init__(self):
            self.weight, self.norm = fnn.param((), fnn.init.Constant()), outsider.Norm(2)

        @fnn.as_layer
        def encode(self, x):
            assert (x.dtype, self.weight.dtype, self.norm.gain.dtype) == (
                "bfloat16",
                "bfloat16",
                "f4",
            )
            return self.norm(x)

    model = Custom(
        lambda m, x: m.coder.encode(x), coder=fnn.with_precision(Coder(), compute="bfloat16")
    )
    assert fnn.predict(model, model.init(KEY), model.init_buffers(), jnp.ones((3, 2))).dtype == "f4"


def test_a_convention_holds_when_nested_and_the_outer_one_wins():
    def shapes(model, **options):
        tensors = fnn.interop.to_torch(model, model.init(KEY), **options)
        return {name: tensor.shape for name, tensor in tensors.items()}

    gpt = fnn.models.GPT2(5, context=2, width=4, depth=2, heads=1, repeat=True)
    nested = shapes(nn.Sequential(body=nn.Remat(gpt)), names={"body": "transformer"})
    assert nested == {f"transformer.{name}": shape for name, shape in shapes(gpt).items()}
    assert nested["transformer.h.1.attn.c_attn.weight"] == (4, 12)
    cells = nn.Sequential(cells=nn.Repeat(outsider.Cell(2, 2), 1))
    names = {*shapes(cells, names={"cells/*/offset": "offsets.*"})}
    assert names == {"cells.0.weight_ih", "cells.0.bias_ih", "cells.0.weight_hh", "offsets.0"}

    class Doubling(outsider.Cell):
        torch_convention = fnn.interop.TorchConvention(layouts={"feedback": lambda w: 2 * w})

    with pytest.raises(fnn.ArgumentError, match="must move each element"):
        shapes(Doubling(2, 2))
