"""What the CPU back end knows about the optimizer of onnxruntime."""
