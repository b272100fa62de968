"""A probe is the model with a switch for each form of each layer, and with its real kernels.

    y = MatMul (x, w)    ->    y = If (layer_0_int16) { MatMul (x, w as int16) }
                                   else { If (layer_0_int8) { ... } else { MatMul (x, w) } }

So one session tells the error of any choice of forms, at the cost of one run.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from graphpass.driver.compilation import Compilation
from graphpass.driver.precision.choose import Choice
from graphpass.driver.precision.gauges import saved
from graphpass.errors import InputError
from graphpass.graph.builder import Builder
from graphpass.graph.constants import Array, constant_tensor
from graphpass.graph.dataflow import downstream, size_sources
from graphpass.graph.edit import remove_nodes, replace_node
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand
from graphpass.passes.base import Context, Pass
from graphpass.passes.precision import (
    APPROXIMATE,
    MARK,
    NO_KERNEL,
    SAFE_BITS,
    Layer,
    Mark,
    MarkLayers,
    NumberType,
)
from graphpass.pipeline.manager import NamedPass, run_pipeline, with_pass
from graphpass.runtime.profiles import result_shapes
from graphpass.runtime.setup import Feed


def marking_pass(pipeline: Sequence[NamedPass]) -> MarkLayers:
    for entry in pipeline:
        if isinstance(entry.action, MarkLayers):
            return entry.action
    raise InputError("--precision needs the pass narrow, which this pipeline lacks")


class IntegerProbe:
    def __init__(
        self, job: Compilation, real_inputs: Container[str | None], sizes: Mapping[str, Array]
    ) -> None:
        settings = job.settings
        settings.progress("building every form of each layer")
        switches = _AddSwitches(marking_pass(job.pipeline), settings.precision, real_inputs, sizes)
        context = Context(job.source.load(), job.target)
        run_pipeline(context, with_pass(job.pipeline, MarkLayers, switches))
        self.layers = switches.candidates()
        self._switches, self._sites = list(switches.marks), switches.sites

        path = saved(job, context.model)
        library = job.builder.for_pipeline(context.kernels, only_here=True)
        if context.kernels and library is None:
            raise InputError(f"--precision has to measure kernels, but {job.notes[-1]}")
        self.subject = job.subject("the probe", path, library)

    def run(self, feed: Feed, choice: Choice) -> Feed:
        return self.subject.run(self._with_switches(feed, choice))

    def multiply_adds(self, feeds: Sequence[Feed]) -> dict[str, float]:
        """Count them for each layer that has a switch and runs, over all of the feeds."""
        shapes = result_shapes(self.subject.setup, [self._with_switches(f, {}) for f in feeds])
        work: dict[str, float] = {}
        for site, (key, depth) in self._sites.items():
            for shape in shapes.get(site, ()):
                # An attention is taken to have as many keys as queries.
                each = 2 * max(shape[:-1]) if depth is None else depth
                work[key] = work.get(key, 0) + math.prod(shape) * each
        return work

    def _with_switches(self, feed: Feed, choice: Choice) -> Feed:
        states = {_switch(key, f): np.array(choice.get(key) == f) for key, f in self._switches}
        return feed | states


def _switch(key: str, form: NumberType) -> str:
    return f"graphpass.{key}_{form}"


@dataclass
class _AddSwitches(Pass):
    marker: MarkLayers
    least_bits: int
    real_inputs: Container[str | None]
    input_sizes: Mapping[str, Array]
    marks: dict[tuple[str, NumberType], Mark] = field(default_factory=dict)
    sites: dict[str, tuple[str, int | None]] = field(default_factory=dict)
    """The key and the depth of the layer behind each outermost If, by the name of the If."""
    _found: dict[str, Layer] = field(default_factory=dict)

    def candidates(self) -> dict[str, Layer]:
        """Return the layers with the forms that a kernel has taken, and without their graph."""
        layers = {}
        for key, layer in self._found.items():
            forms = {f: gain for f, gain in layer.forms.items() if self.marks[key, f].taken == f}
            obstacle = layer.obstacle or (None if forms else NO_KERNEL)
            layers[key] = replace(layer, forms=forms, obstacle=obstacle, holder=None, sites=[])
        return layers

    def run(self, context: Context) -> None:
        deciding = size_sources(context.model)
        self._found = self.marker.layers(context, self.least_bits)
        inputs = (value for value in context.model.graph.inputs if value.name in self.real_inputs)
        real = downstream(context.model.graph, inputs)
        for layer in self._found.values():
            results = [nodes[-1].outputs[0] for _, nodes in layer.sites]
            if layer.forms and not deciding.isdisjoint(results):
                layer.forms = {}
                layer.obstacle = "its result decides a size, which any error could change"
            elif layer.forms and min(layer.forms).bits < SAFE_BITS and real.isdisjoint(results):
                layer.forms = {f: gain for f, gain in layer.forms.items() if f.bits >= SAFE_BITS}
                layer.obstacle = "no real data reaches it"
        for key, layer in self._found.items():
            self._add_to(context, key, layer)
        APPROXIMATE.set(context.model, True)
        context.facts.refresh()

    def _add_to(self, context: Context, key: str, layer: Layer) -> None:
        forms = []
        for form in layer.forms:
            mark = self.marks[key, form] = Mark(
                replace(form, input_sizes=self.input_sizes.get(key))
            )
            switch = ir.val(_switch(key, form), ir.DataType.BOOL, ())
            context.model.graph.inputs.append(switch)
            forms.append(_Form(switch, mark, _marked_copy(layer, mark)))
        for scope, nodes in layer.sites if forms else ():
            result = _switched(Builder(scope, before=nodes[-1]), layer, nodes, forms)
            node = result.producer()
            assert node is not None and node.name
            self.sites[node.name] = key, 0 if nodes[0].op_type == "Gather" else layer.depth
            replace_node(scope, nodes[-1], [result])
            remove_nodes(scope.graph, nodes[:-1])
            context.count("switches")


@dataclass(frozen=True)
class _Form:
    switch: ir.Value
    mark: Mark
    weight: ir.Value | None


def _marked_copy(layer: Layer, mark: Mark) -> ir.Value | None:
    if not isinstance(layer.holder, ir.Value):
        return None
    tensor, graph = constant_tensor(layer.holder), layer.holder.graph
    assert tensor is not None and graph is not None
    copy = Builder(replace(layer.sites[0][0], graph=graph)).constant(tensor)
    MARK.set(copy, mark)
    return copy


def _switched(
    builder: Builder, layer: Layer, nodes: Sequence[ir.Node], forms: Sequence[_Form]
) -> ir.Value:
    """Build the layer in the first of the forms whose switch is on, or else in float32."""
    if not forms:
        return _copy(builder, layer, nodes, None)
    then, otherwise = _branch(builder.scope), _branch(builder.scope)
    then.scope.graph.outputs.append(_copy(then, layer, nodes, forms[0]))
    otherwise.scope.graph.outputs.append(_switched(otherwise, layer, nodes, forms[1:]))
    graphs = {"then_branch": then.scope.graph, "else_branch": otherwise.scope.graph}
    return builder.op("If", forms[0].switch, **graphs)


def _branch(scope: Scope) -> Builder:
    return Builder(replace(scope, graph=ir.Graph([], [], nodes=[], name="branch")))


def _copy(builder: Builder, layer: Layer, nodes: Sequence[ir.Node], form: _Form | None) -> ir.Value:
    copies: dict[ir.Value | None, ir.Value] = {}
    if form is not None and form.weight is not None:
        given = operand(nodes[0], 0 if nodes[0].op_type == "Gather" else 1)
        turn = None if given is layer.holder else given.producer()
        copies[given] = builder.like(turn, [form.weight]).outputs[0] if turn else form.weight
    for node in nodes:
        copy = builder.like(node, [copies.get(value, value) for value in node.inputs])
        copies |= dict(zip(node.outputs, copy.outputs, strict=True))
        if form is not None and node is layer.holder:
            MARK.set(copy, form.mark)
    return copies[nodes[-1].outputs[0]]
