"""Quantizing an ONNX file to int8, with the layers that cannot bear it left in float32."""
