"""Helpers over onnx-ir: walking, building, editing and partitioning graphs."""
