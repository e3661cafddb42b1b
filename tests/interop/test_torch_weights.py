import numpy as np
import pytest

import fnn
from fnn import nn
from fnn.interop import from_torch, to_torch
from tests.support import KEY, assert_identical, normal


def test_names_are_mapped_and_shared_names_fuse():
    model = nn.Sequential(
        blocks=nn.Sequential(
            nn.Sequential(a=nn.Linear(2, 3, bias=False), b=nn.Linear(2, 1, bias=False))
        )
    )
    names, tensors = (
        {"blocks/*/a": "h.*.ab", "blocks/*/b": "h.*.ab"},
        {"h.0.ab.weight": normal(4, 2)},
    )
    params, _ = from_torch(model, tensors, names=names)
    assert_identical(params["blocks"]["0"]["b"]["weight"], normal(4, 2)[3:].T)
    assert_identical(to_torch(model, params, names=names), tensors)


def test_a_load_is_strict_and_a_misspelt_path_raises():
    model = nn.Sequential(fc=nn.Linear(2, 3))
    with pytest.raises(ValueError, match=r"(?s)missing: fc.bias.*extra: head.bias.*float32\[3,2\]"):
        from_torch(model, {"fc.weight": normal(2, 3), "head.bias": normal(3)})
    with pytest.raises(ValueError, match="no layer is at 'fd'. Did you mean 'fc'"):
        from_torch(model, {}, names={"fd": "head"})


def test_a_linear_that_may_follow_a_flatten_must_be_declared():
    model = nn.Sequential(
        conv=nn.Conv1d(1, 2, 1), flat=nn.Flatten(), fc=nn.Linear(6, 1, bias=False)
    )
    params = model.init(KEY) | {"fc": {"weight": np.arange(6.0)[:, None]}}
    with pytest.raises(ValueError, match=r"flattened=\{'fc': 2\}"):
        to_torch(model, params)
    assert to_torch(model, params, flattened={"fc": 2})["fc.weight"].tolist() == [
        [0, 2, 4, 1, 3, 5]
    ]
    lenet = fnn.models.LeNet()
    assert_identical(from_torch(lenet, to_torch(lenet, lenet.init(KEY)))[0], lenet.init(KEY))


def test_every_layer_that_may_take_flattened_maps_is_asked_about():
    model = nn.Sequential(flat=nn.Flatten(), norm=nn.BatchNorm(6), mu=nn.Linear(6, 1))
    params, buffers = model.init(KEY), model.init_buffers()
    params["norm"]["bias"] = np.arange(6.0)
    tensors = fnn.interop.to_torch(model, params, buffers, flattened={"norm": 3, "mu": 3})
    assert tensors["norm.bias"].tolist() == [0, 3, 1, 4, 2, 5]
    for given, other in ("norm", "mu"), ("mu", "norm"):
        with pytest.warns(UserWarning, match=f"{other} may take flattened"):
            fnn.interop.from_torch(model, tensors, flattened={given: 3})


def test_tensors_of_a_type_that_numpy_cannot_take_load():
    class Tensor:
        """As a parameter of PyTorch's behaves in bfloat16, which takes seconds to import."""

        dtype, shape, requires_grad = "torch.bfloat16", (1, 2), True

        def __array__(self, *args, **kwargs):
            raise TypeError("Got unsupported ScalarType BFloat16")

        def detach(self):
            self.requires_grad = False
            return self

        def float(self):
            assert not self.requires_grad
            return np.float32([[1.5, -2]])

    params, _ = from_torch(nn.Linear(2, 1, bias=False), {"weight": Tensor()})
    assert params["weight"].tolist() == [[1.5], [-2]]
