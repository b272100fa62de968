"""This module tells the parts of a Loop apart."""

from __future__ import annotations

import onnx_ir as ir

from graphpass.ops.standard import attribute, standard_op


def unsettled_results(node: ir.Node) -> list[ir.Value]:
    """Return the results of a Loop's body that it stacks, and whose sizes are not all declared."""
    if standard_op(node) != "Loop":
        return []
    body: ir.Graph = attribute(node, "body")
    # The condition and the carried values come first, and the iteration number is no result.
    stacked = list(body.outputs)[len(body.inputs) - 1 :]
    return [value for value in stacked if value.shape is None or not value.shape.is_static()]
