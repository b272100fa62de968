"""Several passes treat the ops of these classes alike. The pointwise ones have their own module."""

REDUCTIONS = frozenset(
    f"Reduce{name}" for name in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
)

ROW_NORMS = frozenset({"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"})
"""The last is onnxruntime's name for RMSNormalization, which it keeps in ONNX's own domain."""

RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
"""The ops that keep the elements and their order, and change only the shape."""

PRODUCTS = frozenset(
    "Attention Conv ConvInteger ConvTranspose Einsum GRU Gemm LSTM MatMul MatMulInteger RNN".split()
)
"""The ops that take about as many steps as a matrix product of their first two operands."""
