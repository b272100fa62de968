"""onnxruntime merges some pointwise ops into their neighbours, and a group would hide them."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from graphpass.graph.constants import constant_derived, constant_scalar, constant_tensor
from graphpass.graph.walk import operands, sole_user, users
from graphpass.kernels.formulas import FORMULAS
from graphpass.ops.quantization import is_dequantized
from graphpass.ops.standard import produced_by, standard_op
from graphpass.shapes.analysis import Facts

_ACTIVATIONS = frozenset({"Relu", "LeakyRelu", "Clip", "HardSigmoid", "Sigmoid", "Tanh"})
_BLOCKED_OPS = frozenset(
    """
    Add AveragePool BatchNormalization Concat Div Erf Gelu GlobalAveragePool GlobalMaxPool
    HardSigmoid MaxPool Mul Relu Resize Sigmoid Sum Tanh
    """.split()
)


def fused_by_runtime(graph: ir.Graph, facts: Facts) -> set[ir.Node]:
    """Return the nodes that a group would take from one of onnxruntime's own fusions."""
    precomputed = constant_derived(graph)
    claimed: set[ir.Node] = set()
    for node in graph:
        op_type = standard_op(node)
        claimed.update(quantization_borders(node))
        if op_type == "Conv":
            claimed.update(_conv_epilogue(node, precomputed))
        elif op_type == "MatMul":
            claimed.update(matmul_scales(node), _gemm_epilogue(node, facts, precomputed))
        elif op_type in ("MatMulInteger", "ConvInteger"):
            claimed.update(_dequantization(node))
    return claimed | _blocked_chains(graph, facts, claimed)


def quantization_borders(node: ir.Node) -> list[ir.Node]:
    """Return the neighbours of a node that onnxruntime's patterns of quantized ops depend on."""
    op_type = standard_op(node)
    if op_type == "QuantizeLinear":
        return list(filter(None, [operands(node)[0].producer()]))
    # Which lossy fusion a product gets depends on how many ops read it, and which.
    is_product = op_type in ("Gemm", "MatMul") and any(map(is_dequantized, operands(node)))
    return list(users(node.outputs[0])) if is_product or op_type == "DequantizeLinear" else []


def _follow(node: ir.Node, *op_types: str) -> ir.Node | None:
    """Return the only reader of the node's result, if it is one of these ops."""
    user = sole_user(node.outputs[0])
    return user if standard_op(user) in op_types else None


def _chain(node: ir.Node, *op_types: str) -> list[ir.Node]:
    """Return the ops that follow the node one after another, as far as they are of these types."""
    chain = [node]
    for op_type in op_types:
        if (user := _follow(chain[-1], op_type)) is None:
            break
        chain.append(user)
    return chain[1:]


def _has_constant(values: Iterable[ir.Value], precomputed: set[ir.Node]) -> bool:
    return any(constant_tensor(v) is not None or v.producer() in precomputed for v in values)


def conv_constants(conv: ir.Node, precomputed: set[ir.Node]) -> list[ir.Node]:
    """Return the ops after a Conv whose per-channel constants go into its weights."""
    chain = [conv]
    while (user := _follow(chain[-1], "Mul", "Add")) and _has_constant(operands(user), precomputed):
        chain.append(user)
    return chain[1:]


def _conv_epilogue(conv: ir.Node, precomputed: set[ir.Node]) -> list[ir.Node]:
    """After its constants, an activation goes into the Conv's own loop."""
    chain = conv_constants(conv, precomputed)
    activation = _follow([conv, *chain][-1], *_ACTIVATIONS)
    return chain if activation is None else [*chain, activation]


def matmul_scales(matmul: ir.Node) -> list[ir.Node]:
    """A scalar factor on an operand is free in the product, as it is at the end of a group."""
    producers = (value.producer() for value in operands(matmul) if sole_user(value))
    return [
        node
        for node in producers
        if node is not None
        and standard_op(node) in ("Mul", "Div")
        and constant_scalar(node.inputs[1]) is not None
        and not _follows_pointwise_ops(node, count=2)
    ]


def _follows_pointwise_ops(node: ir.Node, count: int) -> bool:
    producers = (value.producer() for value in operands(node))
    return count == 0 or any(
        _follows_pointwise_ops(producer, count - 1)
        for producer in producers
        if producer is not None and standard_op(producer) in FORMULAS
    )


def _gemm_epilogue(matmul: ir.Node, facts: Facts, precomputed: set[ir.Node]) -> list[ir.Node]:
    """A product of matrices, its bias and a Relu become one node. A group would be a second."""
    chain = _chain(matmul, "Add", "Relu")
    if len(chain) < 2 or facts[matmul.outputs[0]].rank != 2 or _follow(chain[1], *FORMULAS):
        return []
    biases = (value for value in operands(chain[0]) if facts[value].rank == 1)
    return chain if _has_constant(biases, precomputed) else []


def _dequantization(product: ir.Node) -> list[ir.Node]:
    """Return the Cast, scale and bias after an integer product, and the Mul behind the scale."""
    chain = _chain(product, "Cast", "Mul", "Add")
    if len(chain) == 3 and all(constant_tensor(value) is None for value in operands(chain[2])):
        chain.pop()
    scales = (produced_by(value, "Mul") for node in chain[1:2] for value in operands(node))
    return [*chain, *filter(None, scales)]


def _blocked_chains(graph: ir.Graph, facts: Facts, epilogues: set[ir.Node]) -> set[ir.Node]:
    """Return the ops between 2-D convolutions that run in onnxruntime's blocked channel layout.

    A kernel there would cost a change of layout before it and another after it.
    """
    blocked: set[ir.Node] = set()
    for node in graph:
        op_type = standard_op(node)
        if not node.outputs or facts[node.outputs[0]].rank != 4:
            continue
        images = [v for v in operands(node) if facts[v].rank == 4 and constant_tensor(v) is None]
        follows = bool(images) and all(value.producer() in blocked for value in images)
        if op_type == "Conv" or (follows and (op_type in _BLOCKED_OPS or node in epilogues)):
            blocked.add(node)
    return blocked


def layout_changes(graph: ir.Graph, facts: Facts, block: int) -> int:
    """Estimate how often onnxruntime has to leave its blocked layout between 2-D convolutions."""
    blocked = fused_by_runtime(graph, facts)
    changes = 0
    for node in blocked:
        shape = facts[node.outputs[0]].shape or ()
        if len(shape) == 4:
            is_ragged = isinstance(shape[1], int) and shape[1] % block != 0
            readers = (user for user in users(node.outputs[0]) if user.op_type != "Shape")
            if (is_ragged and node.op_type == "Conv") or not set(readers) <= blocked:
                changes += 1
    return changes
