"""Facts about ONNX operators."""
