"""This package walks, builds, edits and partitions onnx-ir's graphs."""
