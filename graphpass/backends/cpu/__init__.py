"""Kernels in C, as a custom-op library for the CPU provider of onnxruntime."""
