"""The back end for onnxruntime's CUDA provider. Its libraries hold the CPU's kernels too."""
