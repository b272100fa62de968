"""This module turns the body of a region into stages.

A map is pointwise ops that run as one formula, and give one image.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.families.region.members import Image, Member
from graphpass.backends.cpu.families.region.stages import Kind, Stage
from graphpass.graph.walk import operand, operands, sole_user, users
from graphpass.kernels.expressions import Expr, Recorder
from graphpass.kernels.formulas import compute
from graphpass.kernels.loop import Kernel, Load, Output, Store
from graphpass.kernels.types import FLOAT, Scalar
from graphpass.ops.standard import attribute
from graphpass.shapes.fact import Fact

_FLOAT_MAX = float(np.finfo(np.float32).max)


class Translation:
    """`members` has the nodes of the body in order, apart from its constants."""

    def __init__(
        self, body: ir.Graph, members: Mapping[ir.Node, Member], facts: Mapping[ir.Value, Fact]
    ) -> None:
        self.stages: list[Stage] = []
        self._members, self._facts = members, facts
        self._inputs = {value: position for position, value in enumerate(body.inputs)}
        self._outputs = {value: position for position, value in enumerate(body.outputs)}
        self._stage_of: dict[ir.Value, int] = {}
        self._imports: dict[tuple[ir.Value, Image], int] = {}

        clamps = {node: clamp for node in members if (clamp := self._clamp_after(node))}
        skipped = set(clamps.values())
        pointwise = [node for node in members if _is_map(members[node]) and node not in skipped]
        grouped = _group_maps(pointwise, members, facts)
        for node, member in members.items():
            if node in grouped:
                self._add_map(grouped[node])
            elif member.layout is not None:
                self._add_layer(node, clamps.get(node))
            elif not _is_map(member):
                self._add_plain(node)

    def _add(self, stage: Stage) -> int:
        self.stages.append(stage)
        return len(self.stages) - 1

    def _read(self, node: ir.Node, index: int) -> int:
        value, image = operand(node, index), self._members[node].images[index]
        if value in self._stage_of:
            return self._stage_of[value]
        if (value, image) not in self._imports:
            stage = Stage(kind=Kind.IMPORT, position=self._inputs[value], **vars(image))
            self._imports[value, image] = self._add(stage)
        return self._imports[value, image]

    def _define(self, value: ir.Value, stage: int, channels_last: bool) -> None:
        self._stage_of[value] = stage
        if value in self._outputs:
            export = Stage(
                kind=Kind.EXPORT,
                channels=self.stages[stage].channels,
                inputs=(stage,),
                position=self._outputs[value],
                channels_last=channels_last,
            )
            self._add(export)

    def _add_plain(self, node: ir.Node) -> None:
        member = self._members[node]
        inputs = tuple(self._read(node, index) for index in member.images)
        if not member.stages:
            self._define(node.outputs[0], inputs[0], not member.channels_last)
        for value, stage in zip(node.outputs, member.stages, strict=False):
            self._define(value, self._add(replace(stage, inputs=inputs)), member.channels_last)

    def _clamp_after(self, node: ir.Node) -> ir.Node | None:
        """Return a Relu or a Clip that the layer can apply while its sums are in registers."""
        stages, user = self._members[node].stages, sole_user(node.outputs[0])
        if not stages or stages[0].kind not in (Kind.DENSE, Kind.DEPTHWISE):
            return None
        # Whether flushing subnormals has mattered shows only in the sums themselves.
        if stages[0].largest_weight or user is None or user.op_type not in ("Relu", "Clip"):
            return None
        return user

    def _add_layer(self, node: ir.Node, clamp: ir.Node | None) -> None:
        member = self._members[node]
        stage = replace(
            member.stages[0],
            inputs=(self._read(node, 0),),
            operands=tuple(self._inputs[value] for value in operands(node)[1:]),
            format=member.layout.format if member.layout else None,
        )
        if clamp is not None:
            stage = replace(stage, bounds=_bounds(clamp, self._members[clamp]))
        self._define((clamp or node).outputs[0], self._add(stage), member.channels_last)

    def _add_map(self, nodes: list[ir.Node]) -> None:
        sources: dict[tuple[ir.Node, int], int] = {}
        for node in nodes:
            for index in self._members[node].images:
                if operand(node, index).producer() not in nodes:
                    sources[node, index] = self._read(node, index)
            if node.op_type == "BatchNormalization":
                sources[node, 1] = self._add_factor(node, sources[node, 1], sources.pop((node, 4)))

        # Only the first input can come straight from the stage before, so it is the likeliest.
        result = nodes[-1].outputs[0]
        whole = _broadcast_axes(self._facts[result])

        def likelihood(read: tuple[ir.Node, int]) -> tuple[bool, bool, int]:
            value = operand(*read)
            is_whole = _broadcast_axes(self._facts[value]) == whole
            return is_whole, value not in self._inputs, sources[read]

        reads = sorted(sources, key=likelihood, reverse=True)
        inputs = list(dict.fromkeys(sources[read] for read in reads))

        def result_of(loads: list[Expr]) -> Expr:
            results: dict[ir.Value, Expr] = {}
            for node in nodes:
                images = {i: results[v] for i, v in enumerate(node.inputs) if v in results}
                images |= {i: loads[inputs.index(s)] for (n, i), s in sources.items() if n is node}
                results[node.outputs[0]] = _apply(node, self._members[node], images)
            return results[result]

        last = self._members[nodes[-1]]
        reduces = any(self._members[node].stages[0].reduces for node in nodes)
        kernel = _formula(len(inputs), result_of, reduces)
        stage = replace(last.stages[0], inputs=tuple(inputs), formula=kernel, reduces=reduces)
        self._define(result, self._add(stage), last.channels_last)

    def _add_factor(self, norm: ir.Node, scale: int, variance: int) -> int:
        """Take the root and the quotient of a BatchNormalization once, and not for each pixel."""
        epsilon = attribute(norm, "epsilon", 1e-5)
        kernel = _formula(2, lambda loads: loads[0] / (loads[1] + epsilon).apply("sqrt"))
        channels = self.stages[scale].channels
        return self._add(
            Stage(kind=Kind.MAP, channels=channels, inputs=(scale, variance), formula=kernel)
        )


def _is_map(member: Member) -> bool:
    return any(stage.kind == Kind.MAP for stage in member.stages)


def _bounds(clamp: ir.Node, member: Member) -> tuple[float, float]:
    if clamp.op_type == "Relu":
        return 0.0, np.inf
    low, high = member.embedded.get(1), member.embedded.get(2)
    # An absent bound is the largest float, so an infinity does not pass it.
    return (
        attribute(clamp, "min", -_FLOAT_MAX) if low is None else float(low),
        attribute(clamp, "max", _FLOAT_MAX) if high is None else float(high),
    )


def _group_maps(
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
            or _broadcast_axes(facts[result]) != _broadcast_axes(facts[last.outputs[0]])
            or any(members[later].stages[0].reduces for later in maps[last])
        ):
            last = node
        last_of[node] = last
        maps.setdefault(last, []).insert(0, node)
    return maps


def _broadcast_axes(fact: Fact) -> list[bool]:
    return [dim == 1 for dim in fact.shape or ()]


def _formula(inputs: int, result_of: Callable[[list[Expr]], Expr], reduces: bool = False) -> Kernel:
    """Record a kernel whose streams are its inputs in their order, and then its result."""
    recorder = Recorder()
    result = result_of([recorder.record(Load(FLOAT, index)) for index in range(inputs)])
    output = Output(FLOAT, (Store(result.register, tuple(range(inputs))),))
    return Kernel((FLOAT,) * inputs, recorder.instructions, (output,), row_axes=int(reduces))


def _apply(node: ir.Node, member: Member, images: Mapping[int, Expr]) -> Expr:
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
