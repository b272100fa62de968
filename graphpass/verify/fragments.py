"""Cutting out the part of a model that computes some values from others."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from graphpass.graph.domains import is_group_domain
from graphpass.graph.walk import defined_values, dependencies, subgraphs
from graphpass.runtime.sessions import run_once
from graphpass.runtime.setup import Feed, SessionSetup

_COMPUTED = ".computed"


@dataclass(frozen=True)
class Fragment:
    """A value may be both read and computed: then its readers get the one that is fed."""

    model: ir.Model
    nodes: list[ir.Node]
    reads: list[ir.Value]
    results: list[str]
    weights: list[ir.Value]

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
        self._model = model
        self._position = {node: index for index, node in enumerate(model.graph)}
        self.values = {value.name or "": value for value in defined_values(model.graph)}

    def fragment(self, results: Iterable[str], given: Container[str]) -> Fragment:
        """The nodes behind `results`, back to the graph's inputs and the values that are given."""
        results = list(results)
        pending = [self.values[name].producer() for name in results]
        nodes: set[ir.Node] = set()
        leaves: dict[ir.Value, bool] = {}
        while pending:
            node = pending.pop()
            if node is None or node in nodes:
                continue
            nodes.add(node)
            for value in dependencies(node):
                if (value.name or "") in given or value.producer() is None:
                    leaves[value] = (value.name or "") in given or not value.is_initializer()
                else:
                    pending.append(value.producer())
        return Fragment(
            self._model,
            sorted(nodes, key=self._position.__getitem__),
            [value for value, is_fed in leaves.items() if is_fed],
            results,
            [value for value, is_fed in leaves.items() if not is_fed],
        )
