"""Cutting out the part of a model that computes some values from others."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import onnx
import onnx_ir as ir

from graphpass.graph.constants import constant_derived
from graphpass.graph.domains import is_group_domain
from graphpass.graph.layers import layer_of
from graphpass.graph.walk import defined_values, dependencies, is_used, reachable, subgraphs
from graphpass.runtime.evaluate import EXCHANGEABLE_DTYPES
from graphpass.runtime.sessions import run_once
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.shapes.analysis import Facts

_COMPUTED = ".computed"


@dataclass(frozen=True)
class Fragment:
    """A value may be both read and computed: then its readers get the one that is fed."""

    model: ir.Model
    nodes: list[ir.Node]
    reads: list[ir.Value]
    results: list[str]
    weights: list[ir.Value]

    @property
    def names(self) -> list[str]:
        return [*(value.name or "" for value in self.reads), *self.results]

    def proto(self, known: Feed) -> onnx.ModelProto:
        graph = onnx.GraphProto(name="fragment")
        for value in self.reads:
            graph.input.append(_declaration(value, known))
        for weight in self.weights:
            assert weight.const_value is not None
            ir.serde.serialize_tensor_into(graph.initializer.add(), weight.const_value)
            graph.initializer[-1].name = weight.name or ""
        renamed = {*self.results, *(value.name for value in self.reads)}
        for node in self.nodes:
            copy = graph.node.add()
            ir.serde.serialize_node_into(copy, node)
            outputs = [name + _COMPUTED if name in renamed else name for name in copy.output]
            copy.output[:] = outputs
        fed = {value.name for value in self.reads}
        # A result that is not fed is passed on to its readers under its own name.
        for name in self.results:
            if name not in fed:
                graph.node.append(onnx.helper.make_node("Identity", [name + _COMPUTED], [name]))
            graph.output.add(name=name + _COMPUTED)
        return onnx.helper.make_model(
            graph,
            ir_version=self.model.ir_version,
            opset_imports=[
                onnx.helper.make_opsetid(*entry)
                for entry in ({"": 1} | self.model.opset_imports).items()
            ],
            functions=[ir.serde.serialize_function(f) for f in self._functions()],
        )

    def _functions(self) -> list[ir.Function]:
        called = {node.op_identifier() for node in self.nodes}
        is_flat = not any(map(subgraphs, self.nodes)) and all(
            not d or is_group_domain(d) for d, _, _ in called
        )
        return [f for name, f in self.model.functions.items() if name in called or not is_flat]

    def feed(self, known: Feed) -> Feed:
        return {name: known[name] for value in self.reads if (name := value.name or "") in known}

    def run(self, setup: SessionSetup, known: Feed) -> Feed:
        setup = replace(setup, model=self.proto(known).SerializeToString())
        results = run_once(setup, self.feed(known))
        return {name: results[name + _COMPUTED] for name in self.results}


def _declaration(value: ir.Value, known: Feed) -> onnx.ValueInfoProto:
    if value.is_graph_input():
        return ir.serde.serialize_value(value)
    array = known[value.name or ""]
    dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_value_info(value.name or "", dtype, array.shape)


class Cutter:
    """Cuts fragments from the main graph of one model."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._position = {node: index for index, node in enumerate(model.graph)}
        self.values = {value.name or "": value for value in defined_values(model.graph)}

    @cached_property
    def cut_points(self) -> dict[str, None]:
        """The computed values that can be taken out of a run and fed back in, in order."""
        facts, precomputed = Facts(self.model), constant_derived(self.model.graph)
        names = []
        for node in self.model.graph:
            is_inner = node not in precomputed and node.op_type != "Constant"
            for value in node.outputs:
                is_wanted = value.is_graph_output() or (is_inner and is_used(value))
                declared = value.dtype if isinstance(value.type, ir.TensorType) else None
                if is_wanted and (facts[value].dtype or declared) in EXCHANGEABLE_DTYPES:
                    names.append(value.name)
        return dict.fromkeys(filter(None, names))

    def place(self, name: str) -> dict[str, str]:
        """Return the fields by which a report names a computed value and its node."""
        node = self.values[name].producer()
        assert node is not None
        layer = layer_of(node)
        return {"value": name, "node": node.name or "", "op_type": node.op_type, "layer": layer}

    def fragment(self, results: Iterable[str], given: Container[str | None]) -> Fragment:
        """The nodes behind `results`, back to the graph's inputs and the values that are given."""

        def sources(node: ir.Node) -> Iterator[ir.Node]:
            return filter(None, (v.producer() for v in dependencies(node) if v.name not in given))

        results = list(results)
        nodes = reachable(filter(None, (self.values[name].producer() for name in results)), sources)
        nodes.sort(key=self._position.__getitem__)
        read = dict.fromkeys(value for node in nodes for value in dependencies(node))
        weights = [value for value in read if value.is_initializer() and value.name not in given]
        fed = [v for v in read if v.name in given or not (v.producer() or v.is_initializer())]
        return Fragment(self.model, nodes, fed, results, weights)
