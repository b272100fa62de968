"""This package holds facts about ONNX's operators."""
