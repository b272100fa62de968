"""This package reads and writes ONNX's textual syntax without loss."""
