"""Writing a translated graph as an ONNX file, and checking it in onnxruntime."""
