"""A model as a Graphviz picture, with each fusion group, branch and loop body drawn as a box."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping

import onnx_ir as ir

from graphpass.graph.constants import constant_scalar, constant_tensor
from graphpass.graph.domains import is_group_domain
from graphpass.graph.layers import layer_of
from graphpass.graph.walk import operands, subgraphs
from graphpass.reports.layout import printable

_STYLE = (
    'graph [fontname="Helvetica", fontsize=10, bgcolor="white", ranksep=0.25];',
    'node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled", '
    'fillcolor="white", height=0.3];',
    'edge [fontname="Helvetica", fontsize=9, color="#555555", arrowsize=0.7];',
)
_PORT = 'shape=ellipse, style=filled, fillcolor="#eeeeee"'


def to_dot(
    model: ir.Model, labels: Mapping[ir.Value, str], shows: Callable[[ir.Node], bool] | None = None
) -> str:
    """`shows` picks the nodes of the main graph to draw."""
    drawing = _Drawing(model, labels)
    graph, sources = model.graph, dict[ir.Value, str]()
    for value in graph.inputs:
        sources[value] = drawing.box([value.name or "", labels[value]], _PORT)
    drawing.nodes(filter(shows, graph) if shows else graph, sources, labelled=True)
    for value in graph.outputs:
        drawing.edge(sources.get(value), drawing.box([value.name or "", labels[value]], _PORT))
    body = (f"  {line}" for line in (*_STYLE, *drawing.boxes, *drawing.edges))
    return "\n".join(["digraph model {", *body, "}", ""])


class _Drawing:
    def __init__(self, model: ir.Model, labels: Mapping[ir.Value, str]) -> None:
        self._model, self._labels = model, labels
        self._numbers = itertools.count()
        self.boxes: list[str] = []
        self.edges: list[str] = []
        """Kept apart, because an edge inside a cluster would pull both of its ends in."""

    def box(self, lines: list[str], style: str = "") -> str:
        name = f"n{next(self._numbers)}"
        attributes = filter(None, [f"label={_quoted(lines)}", style])
        self.boxes.append(f"{name} [{', '.join(attributes)}];")
        return name

    def edge(self, source: str | None, target: str, label: str = "") -> None:
        if source is not None:
            self.edges.append(f"{source} -> {target} [label={_quoted([label])}];")

    def nodes(self, graph: Iterable[ir.Node], sources: dict[ir.Value, str], labelled: bool) -> None:
        for node in graph:
            group = self._model.functions.get(node.op_identifier())
            if group is not None and is_group_domain(node.domain):
                self._group(node, group, sources)
            elif node.op_type != "Constant":
                self._op(node, sources, labelled)

    def _op(self, node: ir.Node, sources: dict[ir.Value, str], labelled: bool) -> None:
        constants = [self._constant(v) for v in operands(node) if v not in sources]
        layer = layer_of(node) if labelled else ""
        box = self.box([node.op_type, *filter(None, [layer, *constants])])
        for value in dict.fromkeys(operands(node)):
            self.edge(sources.get(value), box, self._labels.get(value, "") if labelled else "")
        for body in subgraphs(node):
            self._open_cluster(f"{node.op_type}: {body.name or ''}", "#f6f6f6")
            for value in body.inputs:
                sources[value] = self.box([value.name or ""], _PORT)
            self.nodes(body, sources, labelled)
            self.boxes.append("}")
            for value in body.outputs:
                self.edge(sources.get(value), box)
        sources.update(dict.fromkeys(node.outputs, box))

    def _group(self, call: ir.Node, group: ir.Function, sources: dict[ir.Value, str]) -> None:
        pairs = zip(group.inputs, operands(call), strict=False)
        inner = {parameter: sources[value] for parameter, value in pairs if value in sources}
        self._open_cluster(f"{group.name[:14]} {layer_of(call)}".rstrip(), "#dcebff")
        self.nodes(group.graph, inner, labelled=False)
        self.boxes.append("}")
        results = zip(call.outputs, group.outputs, strict=False)
        sources.update({value: inner[result] for value, result in results if result in inner})

    def _open_cluster(self, title: str, colour: str) -> None:
        self.boxes.append(f"subgraph cluster_{next(self._numbers)} {{")
        self.boxes.append(f'label={_quoted([title])}; labeljust=l; style=filled; color="{colour}";')

    def _constant(self, value: ir.Value) -> str:
        if (scalar := constant_scalar(value)) is not None:
            return str(scalar.reshape(())[()])
        is_weight = constant_tensor(value) is not None or value.producer() is None
        return self._labels.get(value, "") if is_weight else ""


def _quoted(lines: list[str]) -> str:
    escaped = (
        printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'
