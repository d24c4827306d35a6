"""Translating a graph to ONNX. Only `onnx/` needs the `onnx` and `onnxruntime` packages."""
