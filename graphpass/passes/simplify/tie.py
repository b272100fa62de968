"""Exporters store tied embeddings twice, once as a table and once transposed for a matmul."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_tensor
from graphpass.graph.scope import Scope
from graphpass.graph.tensors import LARGE_BYTES, is_derived
from graphpass.graph.walk import users
from graphpass.passes.base import Context, Pass
from graphpass.passes.simplify.fold import UNFOLDABLE
from graphpass.runtime.evaluate import FOLDABLE_DTYPES

_CORNER = 4
_BLOCK = 512


@dataclass(frozen=True)
class Tie(Pass):
    """Store a matrix once where the model also has its transposed copy, as tied embeddings do.

    Before:  e = Gather(table, ids); y = MatMul(h, head)
    After:   e = Gather(table, ids); t = Transpose(table); y = MatMul(h, t)
    """

    def run(self, context: Context) -> None:
        for scope in context.scopes():
            context.count("weights tied", _tie(scope))


def _tie(scope: Scope) -> int:
    matrices = {
        value: tensor
        for value in scope.graph.initializers.values()
        if (tensor := constant_tensor(value)) is not None
        and len(tensor.shape) == 2
        and tensor.dtype in FOLDABLE_DTYPES
        and tensor.nbytes >= LARGE_BYTES
        and not is_derived(tensor)
        and not value.is_graph_output()
        and all(user.op_type != "DequantizeLinear" for user in users(value))
    }
    kept: dict[Hashable, list[ir.Value]] = defaultdict(list)
    tied = 0
    # A matmul can read its operand transposed, so those that other ops read come first and stay.
    for value in sorted(matrices, key=lambda v: all(user.op_type == "MatMul" for user in users(v))):
        tensor = matrices[value]
        shape, corner = tuple(tensor.shape.numpy()), tensor.numpy()[:_CORNER, :_CORNER].copy()
        twins = kept[tensor.dtype, shape[::-1], corner.T.tobytes()][:1]
        if twins and _is_transpose(matrices[twins[0]], tensor) and len(scope.graph):
            builder = Builder(scope, before=next(iter(scope.graph)))
            value.replace_all_uses_with(builder.op("Transpose", twins[0], perm=[1, 0]))
            UNFOLDABLE.set(builder.created[-1], True)
            del scope.graph.initializers[value.name or ""]
            tied += 1
        else:
            kept[tensor.dtype, shape, corner.tobytes()].append(value)
    return tied


def _is_transpose(first: ir.TensorProtocol, second: ir.TensorProtocol) -> bool:
    """Compare bit for bit, in blocks that stay in the cache."""
    a, b = (tensor.numpy().view(f"u{tensor.dtype.bitwidth // 8}") for tensor in (first, second))
    return all(
        np.array_equal(a[i : i + _BLOCK, j : j + _BLOCK], b[j : j + _BLOCK, i : i + _BLOCK].T)
        for i in range(0, a.shape[0], _BLOCK)
        for j in range(0, a.shape[1], _BLOCK)
    )
