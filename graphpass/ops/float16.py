"""What onnxruntime's CPU provider does with an op of float16.

An op that has no kernel for it runs in float32, between casts. Two casts that meet are dropped, so
a value is rounded only on its way into or out of an op that has such a kernel.
"""

from __future__ import annotations

import onnx_ir as ir

from graphpass.graph.state import Key
from graphpass.graph.walk import subgraphs
from graphpass.ops.contrib import CONTRIB_DOMAIN

CARRIED: Key[bool] = Key("carried_in_float32")
"""True of a node that reads or gives float16, but may see no rounding to it.

Whether it does depends on its neighbours, so any rewrite could make it round.
"""

CASTS = frozenset({"Cast", "CastLike"})
MOVING = frozenset(
    """
    Compress Concat Expand Flatten Gather GatherElements GatherND Identity Reshape
    ReverseSequence Slice Split Squeeze Transpose Unsqueeze
    """.split()
)
"""The ops that have a kernel, and only select or rearrange elements."""

# Each op has a kernel for float16 from this opset on.
_KERNELS = {
    **dict.fromkeys(MOVING | CASTS, 1),
    **dict.fromkeys(
        """
        Attention BitCast Constant ConstantOfShape DequantizeLinear IsInf IsNaN LayerNormalization
        Mod Optional OptionalGetElement OptionalHasElement QuantizeLinear RMSNormalization
        RandomNormalLike RandomUniformLike RotaryEmbedding Round Scatter ScatterElements ScatterND
        SequenceAt SequenceConstruct SequenceInsert Shape Shrink Sign SimplifiedLayerNormalization
        SplitToSequence TensorScatter
        """.split(),
        1,
    ),
    **dict.fromkeys(["Clip", "Max", "Min"], 12),
    "Celu": 28,
}
_CONTRIB_WITHOUT_KERNEL = frozenset(
    """
    Attention BiasGelu EmbedLayerNormalization FastGelu FusedConv FusedGemm FusedMatMul Gelu
    MultiHeadAttention QuickGelu TransposeMatMul
    """.split()
)


def lacks_float16_kernel(node: ir.Node, opset: int) -> bool:
    if node.domain == CONTRIB_DOMAIN:
        return node.op_type in _CONTRIB_WITHOUT_KERNEL
    if node.domain != "" or subgraphs(node):
        return False
    return node.op_type not in _KERNELS or opset < _KERNELS[node.op_type]
