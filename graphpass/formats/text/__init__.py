"""ONNX's textual syntax, made lossless."""
