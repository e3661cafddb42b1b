"""Products and convolutions in 8-bit integers, by ONNX Runtime's tools."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass
from onnxruntime import quantization

from fnn.export.to_onnx.files import on_disk
from fnn.export.to_onnx.graph import known
from fnn.export.to_onnx.rules.windows import KEEPS_NAN

# The rest stays in floats. A table's raw columns, above all, share no scale.
_QUANTIZED = ["Conv", "ConvTranspose", "MatMul", "Gemm", "Relu", "MaxPool"]


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Iterable[Mapping[str, Any]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Mapping[str, Any] | None:
        return next(self._feeds, None)


def quantize(model: ir.Model, feeds: Iterable[Mapping[str, Any]]) -> ir.Model:
    model = model.clone()
    for node in model.graph:
        if node.doc_string == KEEPS_NAN and node.inputs[0]:  # an integer cannot be NaN
            node.outputs[0].replace_all_uses_with(node.inputs[0])
    RemoveUnusedNodesPass()(model)
    # ONNX Runtime cannot run a stack of weights that has a scale for each column.
    products = (node for node in model.graph if node.op_type == "MatMul")
    stacked = [n.name for n in products if any(getattr(known(x), "ndim", 0) > 2 for x in n.inputs)]
    with on_disk(model) as path:
        prepared, result = path.with_name("prepared.onnx"), path.with_name("int8.onnx")
        quantization.quant_pre_process(path, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            result,
            _Reader(feeds),
            op_types_to_quantize=_QUANTIZED,
            nodes_to_exclude=stacked,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            # With 8 bits in the weights, sums overflow on x86 processors without VNNI.
            reduce_range=True,
            extra_options={
                "MatMulConstBOnly": True,  # attention's weights need more than 8 bits
                "OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"],
            },
        )
        return RemoveUnusedOpsetsPass()(ir.load(result)).model
