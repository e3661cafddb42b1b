"""From a traced function to an ONNX graph. It needs the `onnx` extra."""
