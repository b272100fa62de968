"""This pass folds constants, within limits on the model's growth and on the work."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphpass import limits
from graphpass.errors import RunError
from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_tensor
from graphpass.graph.edit import replace_node
from graphpass.graph.inline import inline_branch
from graphpass.graph.scope import Scope
from graphpass.graph.state import Key
from graphpass.graph.tensors import derived_tensor
from graphpass.graph.walk import is_read_only_by, is_used, operand, operands, sole_user, use_count
from graphpass.ops.kinds import PRODUCTS, RESHAPES
from graphpass.ops.purity import is_rewritable
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.base import Context, Pass, option
from graphpass.passes.rewrite import replace_and_prune
from graphpass.passes.weights import weight_reader
from graphpass.runtime.evaluate import FOLDABLE_DTYPES, evaluate
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import static_size

DEFAULT_MAX_GROWTH = 512 * 1024

UNFOLDABLE: Key[bool] = Key("unfoldable")
"""True of a node that was put in to keep the file small."""
_GROWN: Key[int] = Key("bytes_added_by_folding")
_COMPUTED: Key[int] = Key("bytes_computed_by_folding")
"""A model holds what all runs of this pass have spent of their two budgets."""
_BATCH_BYTES = 2**25
_LAYOUT_OPS = RESHAPES | {"Transpose"}
_NODE_SHARE = 8
"""One node may use this fraction of the cap, so that it cannot starve the rest."""
_FREE_BYTES = 64
"""A result of this size takes no more room than the node that computes it."""


@dataclass(frozen=True)
class Fold(Pass):
    """Compute what does not depend on the inputs, and take the branch of a constant If.

    Before:  c = Sqrt(4.0); y = Mul(x, c)
    After:   y = Mul(x, 2.0)
    """

    max_growth: int = option(DEFAULT_MAX_GROWTH, "bytes by which folding may enlarge the model")

    def run(self, context: Context) -> None:
        for scope in context.scopes():
            _resolve_branches(context, scope)
            lift_constants(context, scope)
            _fold_tracked(context, scope)
            _fold_layouts(context, scope)
            for nodes in self._plan(context, scope):
                _fold_batch(context, scope, nodes)

    def _plan(self, context: Context, scope: Scope) -> list[list[ir.Node]]:
        """Return the nodes to compute, in batches. Sizes come first, so nothing huge is built."""
        batches: list[list[ir.Node]] = [[]]
        planned: set[ir.Node] = set()
        grown, computed = _GROWN.get(context.model) or 0, _COMPUTED.get(context.model) or 0
        batch_bytes = 0
        for node in scope.graph:
            inputs = operands(node)
            is_constant = (
                v.producer() in planned or constant_tensor(v) is not None for v in inputs
            )
            if not _is_foldable(node) or not all(is_constant):
                continue
            if (sizes := _bytes_of(context.facts, [*inputs, *node.outputs])) is None:
                continue
            freed = {
                v for v in inputs if not v.is_graph_output() and use_count(v) == inputs.count(v)
            }
            written = sum(sizes[value] for value in node.outputs)
            growth = written - sum(sizes[value] for value in freed)
            room = min(self.max_growth // _NODE_SHARE, self.max_growth - grown)
            if growth > (allowed := max(room, min(_FREE_BYTES, self.max_growth))):
                reason = f"folding it would add {growth} bytes, and max_growth leaves it {allowed}"
                context.remark(node, reason)
                continue
            if work := _why_too_much_work(node, sizes, computed + written):
                context.remark(node, f"folding it would take too much work: {work}")
                continue
            if growth > _FREE_BYTES:
                grown += growth
            computed += written
            if batch_bytes > _BATCH_BYTES:
                batches.append([])
                batch_bytes = 0
            batch_bytes += sum(sizes.values())
            batches[-1].append(node)
            planned.add(node)
        if computed:
            _GROWN.set(context.model, grown)
            _COMPUTED.set(context.model, computed)
        return batches


def _fold_batch(context: Context, scope: Scope, nodes: Sequence[ir.Node]) -> None:
    """A node that fails is left alone. It then fails at run time, or is never reached."""
    tensors = {value: constant_tensor(value) for node in nodes for value in operands(node)}
    known = {value: tensor.numpy() for value, tensor in tensors.items() if tensor is not None}

    def computes(part: Sequence[ir.Node], wanted: Sequence[ir.Node]) -> bool:
        inputs = {v: known[v] for node in part for v in operands(node) if v in known}
        results = {v: context.facts[v].dtype for node in wanted for v in node.outputs}
        try:
            known.update(evaluate(part, inputs, results, scope.opset))
        except RunError:
            return False
        return True

    members = set(nodes)
    last = [node for node in nodes if not is_read_only_by(node, members)]
    if last and not computes(nodes, last):
        last = [n for n in nodes if known.keys() >= set(operands(n)) and computes([n], [n])]
    for node in last:
        builder = Builder(scope, before=node)
        replace_and_prune(scope, node, [builder.constant(known[value]) for value in node.outputs])
        context.count("nodes folded")


def _why_too_much_work(node: ir.Node, sizes: Mapping[ir.Value, int], total: int) -> str | None:
    if total > limits.MAX_FOLDED_BYTES:
        return f"{total} bytes for the model, where the limit is {limits.MAX_FOLDED_BYTES}"
    if node.op_type not in PRODUCTS:
        return None
    # For matrices of MxK, KxN and MxN floats, this is MKN.
    steps = math.sqrt(math.prod(sizes[v] / 4 for v in (*operands(node)[:2], node.outputs[0])))
    if steps > limits.MAX_FOLDED_PRODUCTS:
        return f"{steps:.0f} multiply-adds, where the limit is {limits.MAX_FOLDED_PRODUCTS}"
    return None


def _is_foldable(node: ir.Node) -> bool:
    if not is_rewritable(node) or node.op_type == "Constant" or UNFOLDABLE.get(node):
        return False
    # A constant output needs a node to carry its name.
    if node.op_type == "Identity" and node.outputs[0].is_graph_output():
        return False
    return all(value.name for value in node.outputs) and any(map(is_used, node.outputs))


def _bytes_of(facts: Facts, values: Sequence[ir.Value]) -> dict[ir.Value, int] | None:
    """Return the size of each value, if all are known and of types that can be folded."""
    sizes = {}
    for value in values:
        dtype, items = facts[value].dtype, static_size(facts[value].shape)
        if items is None or dtype not in FOLDABLE_DTYPES:
            return None
        sizes[value] = items * int(dtype.itemsize)
    return sizes


def _resolve_branches(context: Context, scope: Scope) -> None:
    for node in list(scope.graph):
        if standard_op(node) == "If":
            condition = context.facts[operand(node, 0)].ints
            if condition is not None and len(condition) == 1:
                taken = attribute(node, "then_branch" if condition[0] else "else_branch")
                inline_branch(scope, node, taken)
                context.count("branches taken")


def lift_constants(context: Context, scope: Scope) -> None:
    if scope.in_function:
        return
    for node in scope.graph:
        if standard_op(node) == "Constant" and not node.outputs[0].is_graph_output():
            tensor = constant_tensor(node.outputs[0])
            if tensor is not None:
                replace_node(scope, node, [Builder(scope).constant(tensor)])
                context.count("constants lifted")


def _fold_tracked(context: Context, scope: Scope) -> None:
    """Fold what shape analysis has computed, whether or not its inputs are constant."""
    for node in scope.graph:
        if len(node.outputs) == 1 and _is_foldable(node):
            fact = context.facts[node.outputs[0]]
            if fact.ints is not None and fact.dtype is not None:
                array = np.array(fact.ints, fact.dtype.numpy())
                result = Builder(scope, node).constant(array if fact.rank else array.reshape(()))
                replace_and_prune(scope, node, [result])
                context.count("nodes folded")


def _fold_layouts(context: Context, scope: Scope) -> None:
    """Rearrange weights that nothing else reads, and only once their values are asked for."""
    for node in scope.graph:
        if node.op_type not in _LAYOUT_OPS or not _is_foldable(node):
            continue
        source, tensor = operand(node, 0), constant_tensor(node.inputs[0])
        shape = context.facts[node.outputs[0]].shape
        if tensor is None or tensor.dtype not in FOLDABLE_DTYPES or not sole_user(source):
            continue
        if static_size(shape) == tensor.size:
            sizes = [dim for dim in shape or () if isinstance(dim, int)]
            read = weight_reader(node.outputs[0] if node.op_type == "Transpose" else source)
            result = derived_tensor(read, tensor.dtype, sizes)
            replace_and_prune(scope, node, [Builder(scope, before=node).constant(result)])
            context.count("nodes folded")
