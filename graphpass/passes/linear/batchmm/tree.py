"""A sum of matmuls becomes one: a @ b + c @ d is [a c] @ [b; d]."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.scope import Scope
from graphpass.graph.walk import flattened, operand, operands, sole_user
from graphpass.ops import versions
from graphpass.ops.quantization import borders_quantization
from graphpass.ops.standard import attribute, produced_by, standard_op
from graphpass.passes.linear.batchmm.operands import (
    COLUMNS,
    ROWS,
    Joiner,
    is_matrix_product,
    shape_of,
)
from graphpass.passes.linear.batchmm.policy import Policy
from graphpass.passes.rewrite import replace_and_prune
from graphpass.shapes.analysis import Facts

_SUMS = ("Add", "Sum")


@dataclass(frozen=True)
class _Leaf:
    term: ir.Value
    matmul: ir.Node
    transpose: ir.Node | None


def reduce_trees(scope: Scope, joiner: Joiner, policy: Policy) -> int:
    """Return the number of matmuls that were joined."""
    if scope.opset < versions.BROADCASTING:
        return 0
    roots = [n for n in scope.graph if standard_op(n) in _SUMS and not _is_inner(n.outputs[0])]
    return sum(
        _reduce(scope, joiner, policy, root) for root in roots if not borders_quantization(root)
    )


def _is_inner(value: ir.Value) -> bool:
    return standard_op(value.producer()) in _SUMS and standard_op(sole_user(value)) in _SUMS


def _leaf(term: ir.Value, facts: Facts) -> _Leaf | None:
    transpose = produced_by(term, "Transpose")
    product = term if transpose is None else operand(transpose, 0)
    matmul = product.producer()
    if matmul is None or not is_matrix_product(matmul, facts):
        return None
    return _Leaf(term, matmul, transpose) if sole_user(term) and sole_user(product) else None


def _family(leaf: _Leaf, facts: Facts) -> Hashable:
    """Return a key that is equal for leaves whose operands differ in the inner size alone."""
    left, right = (shape_of(value, facts) for value in operands(leaf.matmul))
    order = leaf.transpose and tuple(attribute(leaf.transpose, "perm", ("reversed",)))
    return left[:-1], right[:-2], right[-1], order


def _reduce(scope: Scope, joiner: Joiner, policy: Policy, root: ir.Node) -> int:
    terms = flattened(root, _is_inner)
    families: dict[Hashable, list[_Leaf]] = defaultdict(list)
    for leaf in filter(None, (_leaf(term, joiner.facts) for term in terms)):
        families[_family(leaf, joiner.facts)].append(leaf)

    origins = [*(leaf.matmul for leaves in families.values() for leaf in leaves), root]
    builder = Builder(scope, before=root, origins=origins)
    products: list[ir.Value] = []
    joined: set[ir.Value] = set()
    for leaves in families.values():
        order = joiner.order([operand(leaf.matmul, 0) for leaf in leaves], COLUMNS)
        matmuls = [leaves[index].matmul for index in order]
        lefts, rights = ([operand(node, side) for node in matmuls] for side in (0, 1))
        free_sides = joiner.is_free(lefts, COLUMNS), joiner.is_free(rights, ROWS)
        if policy.reduces_tree(matmuls, free_sides):
            left, right = joiner.join(builder, lefts, COLUMNS), joiner.join(builder, rights, ROWS)
            product = builder.op("MatMul", left, right)
            if (transpose := leaves[0].transpose) is not None:
                product = builder.like(transpose, [product]).outputs[0]
            products.append(product)
            joined.update(leaf.term for leaf in leaves)
    if products:
        total, *others = [*products, *(term for term in terms if term not in joined)]
        for term in others:
            total = builder.op("Add", total, term)
        replace_and_prune(scope, root, [total])
    return len(joined)
