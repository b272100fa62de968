"""Converting the text of a TorchScript graph to ONNX, without torch."""
