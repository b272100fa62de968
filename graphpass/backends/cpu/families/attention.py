"""The attention family computes softmax(f(query @ key)) @ value, for any pointwise f.

The attention pass moves the ops into a group, with the transposes and scales around them:

    products = MatMul (query, key)
    scores = Add (products, mask)
    weights = Softmax (scores)
    y = MatMul (weights, value)    ->    y = graphpass.attention_0 (query, key, mask, value)
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.backends.cpu.family import AnchorPass
from graphpass.backends.cpu.formats import ProductFormat, take_format
from graphpass.graph.constants import constant_array, constant_scalar
from graphpass.graph.order import sort_nodes
from graphpass.graph.outline import outline
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand, operands
from graphpass.kernels.anchor import ANCHOR, Anchor
from graphpass.kernels.loop import Kernel
from graphpass.kernels.lowering import Lowering
from graphpass.kernels.support import embedded_constant
from graphpass.ops.standard import standard_op
from graphpass.passes.attention import find_attention
from graphpass.passes.base import Context
from graphpass.passes.patterns import NoMatchError
from graphpass.passes.shared_heads import gather_shared_heads
from graphpass.shapes.fact import Fact

_SATURATING = {"Clip": (0,), "Max": (0, 1), "Min": (0, 1), "Tanh": (0,)}
_MONOTONE_OPERANDS = _SATURATING | {
    "Add": (0, 1),
    "Div": (0,),
    "Mul": (0, 1),
    "Neg": (0,),
    "Sub": (0, 1),
    "Sum": (0, 1, 2),
    "Where": (1, 2),
}
"""Each op is monotone in any one of these operands, while the others are fixed."""


@dataclass(frozen=True, kw_only=True)
class Attention(Anchor):
    """The operands are a query, a key and a value. The kernel's generated half is f."""

    family = "attention"
    takes_epilogue = False

    orders: tuple[tuple[int, ...], ...]
    """The three, and the result, are transposed so. The order is empty for one that is not."""
    zeroes_nan: bool
    """Whether a row of weights that is NaN becomes 0."""
    scale: float
    """The product of the constant factors of the query, the key and plain scores."""
    has_score_ops: bool
    """Whether f does anything."""
    is_monotone: bool = False
    """Whether each score only rises, or only falls, with its product. Then keys can be skipped."""
    biased_factor: float = 0.0
    """If it is not 0, f multiplies a product by this and adds a tensor, and does nothing else."""
    repeats: int = 1
    """This many heads in a row share each head of the key and the value."""
    format: ProductFormat | None = None

    @property
    def variant(self) -> str:
        return "scored" if self.has_score_ops else "plain"

    def parameters(self) -> dict[str, object]:
        return super().parameters() | {"orders": tuple(list(order) for order in self.orders)}

    def lower(self, body: ir.Graph, facts: Mapping[ir.Value, Fact]) -> Kernel:
        nodes = list(body)
        first, second = (node for node in nodes if node.op_type == "MatMul")
        (softmax,) = (node for node in nodes if node.op_type == "Softmax")
        paths = [_path_from_input(value) for value in (*operands(first), operand(second, 1))]
        lowering = Lowering(body, facts)
        sources, scores = [source for source, _ in paths], operand(softmax, 0)
        if not self.has_score_ops:  # Any factors of the products are in the scale.
            lowering.add_anchor(self, sources, scores)
            return lowering.kernel([scores])
        lowering.add_anchor(self, sources, first.outputs[0])
        on_paths = {node for _, path in paths for node in path}
        for node in nodes[nodes.index(first) + 1 : nodes.index(softmax)]:
            if node not in on_paths:
                lowering.add(node)
        return lowering.kernel([scores])


def _path_from_input(value: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
    """Return the input behind a value, and the ops between the two that the anchor does."""
    path = []
    while (node := value.producer()) is not None:
        path.append(node)
        value = next(source for source in operands(node) if constant_scalar(source) is None)
    return value, path


def _is_monotone(score_ops: Sequence[ir.Node], region: Sequence[ir.Node]) -> bool:
    """Whether the scores of two products bound that of any between them, unless one is NaN."""
    # Inf times 0 is a NaN between two infinite scores. An op that saturates would conceal those.
    may_be_infinite = False
    for node in score_ops:
        sources = operands(node)
        places = [i for i, value in enumerate(sources) if value.producer() in region]
        if len(places) != 1 or places[0] not in _MONOTONE_OPERANDS.get(node.op_type, ()):
            return False
        if node.op_type in ("Mul", "Div"):
            factor = constant_scalar(sources[1 - places[0]])
            may_be_infinite |= not factor or not math.isfinite(factor.item())
        elif node.op_type in _SATURATING and may_be_infinite:
            return False
    return True


def _biased_factor(score_ops: Sequence[ir.Node]) -> float:
    """Return the factor of an f that only scales the products and adds to them, or else 0."""
    op_types = [node.op_type for node in score_ops]
    if op_types not in (["Add"], ["Mul", "Add"], ["Div", "Add"]):
        return 0.0
    if any(constant_scalar(value) is not None for value in operands(score_ops[-1])):
        return 0.0
    if len(score_ops) == 1:
        return 1.0
    left, right = (constant_scalar(value) for value in operands(score_ops[0]))
    number = left if right is None and op_types[0] == "Mul" else right
    if number is None or not 1e-4 < abs(factor := float(number.item())) < 1e4:
        return 0.0
    return factor if op_types[0] == "Mul" else 1 / factor


@dataclass(frozen=True)
class FuseAttention(AnchorPass):
    """Make one group of softmax(f(query @ key)) @ value, which never writes the scores whole."""

    def run_on(self, context: Context, scope: Scope) -> None:
        softmaxes = [node for node in scope.graph if standard_op(node) == "Softmax"]
        if softmaxes:
            context.count("copies of heads gathered", gather_shared_heads(scope, context.facts))
        position = {node: index for index, node in enumerate(scope.graph)}
        for softmax in softmaxes:
            try:
                found = find_attention(softmax, context.facts, scope.opset, for_kernel=True)
            except NoMatchError as error:
                context.remark(softmax, f"it is no attention that a kernel takes: {error}")
                continue
            region = sorted(found.nodes, key=position.__getitem__)
            embedded = {
                (node, index): embedded_constant(node, index, context.facts)
                for node in region
                for index in range(len(node.inputs))
            }
            embedded |= {
                (n, 1): constant_array(n.inputs[1]) for n in region if n.op_type == "Gather"
            }
            anchor = Attention(
                orders=(found.query.order, found.key.order, found.value.order, found.result.order),
                zeroes_nan=found.zeroes_nan,
                scale=found.scale,
                has_score_ops=bool(found.score_ops),
                is_monotone=_is_monotone(found.score_ops, region),
                biased_factor=_biased_factor(found.score_ops),
                repeats=found.repeats,
                format=take_format(softmax, weights_right=False),
            )
            call = outline(context.model, scope, region, embedded, stem="attention")
            ANCHOR.set(context.model.functions[call.op_identifier()], anchor)
            context.count("attentions")
        if softmaxes:
            sort_nodes(scope.graph)
