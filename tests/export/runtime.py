"""Exported ONNX files, read and run without fnn."""

import collections

import jax
import numpy as np
import onnx
import onnxruntime

from tests.support import assert_close


class Saved:
    def __init__(self, exported, folder):
        exported.save(path := folder / "model.onnx")
        onnx.checker.check_model(path, full_check=True)
        self.proto = onnx.load(path)
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.counts = collections.Counter(node.op_type for node in self.proto.graph.node)

    def __call__(self, *inputs, **named):
        names = [value.name for value in self.session.get_inputs() if value.name not in named]
        feed = dict(zip(names, inputs, strict=True)) | named
        return self.session.run(None, {name: np.asarray(x) for name, x in feed.items()})


def assert_same(got, want):
    """To 1e-4, with NaN and infinities in the same places, and integers exactly."""
    for a, b in zip(got, map(np.asarray, jax.tree.leaves(want)), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        inexact = np.isfinite(b) & (b.dtype.kind == "f")
        np.testing.assert_array_equal(a[~inexact], b[~inexact])
        assert_close(a[inexact], b[inexact], 1e-4)
