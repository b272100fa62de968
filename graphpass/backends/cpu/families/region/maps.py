"""A map is pointwise ops of a region that run as one formula, and give one image."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from graphpass.backends.cpu.families.region.members import Member
from graphpass.graph.walk import users
from graphpass.kernels.expressions import Expr, Recorder
from graphpass.kernels.formulas import compute
from graphpass.kernels.loop import Kernel, Load, Output, Store
from graphpass.kernels.types import FLOAT, Scalar
from graphpass.shapes.fact import Fact


def group_maps(
    nodes: Sequence[ir.Node], members: Mapping[ir.Node, Member], facts: Mapping[ir.Value, Fact]
) -> dict[ir.Node, list[ir.Node]]:
    """Return the nodes of each map in order, by the last of them."""
    maps: dict[ir.Node, list[ir.Node]] = {}
    last_of: dict[ir.Node, ir.Node] = {}
    for node in reversed(nodes):
        result = node.outputs[0]
        readers = {last_of.get(user) for user in users(result)}
        last = readers.pop() if len(readers) == 1 and not result.is_graph_output() else None
        # A gate would be computed again for each pixel, and what precedes a norm in each pass.
        if (
            last is None
            or broadcast_axes(facts[result]) != broadcast_axes(facts[last.outputs[0]])
            or any(members[later].stages[0].reduces for later in maps[last])
        ):
            last = node
        last_of[node] = last
        maps.setdefault(last, []).insert(0, node)
    return maps


def broadcast_axes(fact: Fact) -> list[bool]:
    return [dim == 1 for dim in fact.shape or ()]


def formula(inputs: int, result_of: Callable[[list[Expr]], Expr], reduces: bool = False) -> Kernel:
    """Record a kernel whose streams are its inputs in their order, and then its result."""
    recorder = Recorder()
    result = result_of([recorder.record(Load(FLOAT, index)) for index in range(inputs)])
    output = Output(FLOAT, (Store(result.register, tuple(range(inputs))),))
    return Kernel((FLOAT,) * inputs, recorder.instructions, (output,), row_axes=int(reduces))


def apply(node: ir.Node, member: Member, images: Mapping[int, Expr]) -> Expr:
    """Compute a node from the expressions of its images, which are by their position."""
    if node.op_type == "BatchNormalization":
        # The factor, which has its own map, stands in for the scale.
        return (images[0] - images[3]) * images[1] + images[2]
    recorder = next(iter(images.values())).recorder
    inputs: list[Expr | None] = []
    for index in range(len(node.inputs)):
        scalar = member.embedded.get(index)
        inputs.append(
            images.get(index) if scalar is None else recorder.immediate(scalar, Scalar.F32)
        )
    return compute(node, inputs)
