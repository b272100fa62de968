"""Some pointwise ops cost nothing on the CUDA provider, unless a group hides them."""

from __future__ import annotations

import onnx_ir as ir

from graphpass.backends.cpu.ort.fusions import conv_constants, matmul_scales, quantization_borders
from graphpass.graph.constants import constant_derived
from graphpass.ops.contrib import contrib_op
from graphpass.ops.standard import standard_op
from graphpass.shapes.analysis import Facts


def fused_by_runtime(graph: ir.Graph, facts: Facts) -> set[ir.Node]:
    """Return the nodes that onnxruntime folds into a product, or needs to see beside a QDQ op."""
    precomputed = constant_derived(graph)
    claimed: set[ir.Node] = set()
    for node in graph:
        claimed.update(quantization_borders(node))
        if contrib_op(node):  # The provider has a fused kernel for each.
            claimed.add(node)
        elif standard_op(node) == "Conv":
            claimed.update(conv_constants(node, precomputed))
        elif standard_op(node) == "MatMul":
            claimed.update(matmul_scales(node))
    return claimed
