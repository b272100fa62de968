"""What each layer of the source model costs in a model that runs under onnxruntime's optimizer.

onnxruntime times the nodes that it has made itself. Each is traced back to the nodes of the model
that it stands for, and its time is split among those by their multiply-adds.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from graphpass.formats.load import load_model
from graphpass.formats.protos import graphs_and_functions
from graphpass.formats.save import save_model
from graphpass.graph.constants import constant_derived, constant_tensor
from graphpass.graph.dataflow import varying_values
from graphpass.graph.domains import is_group_domain
from graphpass.graph.inline import inline_functions
from graphpass.graph.layers import layers_of, set_layers
from graphpass.graph.names import Names, node_label
from graphpass.graph.walk import (
    defined_values,
    nested_graphs,
    nested_nodes,
    operands,
    reachable,
    users,
)
from graphpass.ops.multiply_adds import multiply_adds
from graphpass.runtime.profiles import node_seconds, node_shapes
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.shapes.analysis import Facts

_SIZES_AND_FLAGS = (ir.DataType.INT64, ir.DataType.BOOL)


@dataclass(frozen=True, kw_only=True)
class LayerCost:
    """The figures are for one run, and leave out the layers that this one holds."""

    layer: str
    """This is empty for the nodes that are in none. A model without layers has its nodes here."""
    seconds: float
    parameters: int
    multiply_adds: int


@dataclass(frozen=True)
class _Cost:
    layers: Sequence[str]
    parameters: int
    multiply_adds: int


def layer_costs(
    setup: SessionSetup, has_library: bool, feed: Feed, runs: int, scratch: Path
) -> tuple[LayerCost, ...]:
    assert isinstance(setup.model, Path)
    flat = _opened(setup.model)
    parts = {call.name: nodes for call, nodes in _inline(flat, keeps_groups=False).items()}
    flat_setup = replace(setup, model=save_model(flat, scratch / "flat.onnx")[-1])
    costs = _static_costs(flat, replace(flat_setup, optimized=False), feed)
    timed, timed_setup = flat, flat_setup
    if has_library:
        _inline(timed := _opened(setup.model), keeps_groups=True)
        timed_setup = replace(setup, model=save_model(timed, scratch / "timed.onnx")[-1])
    seconds = node_seconds(timed_setup, feed, runs, saved := scratch / "as-run.onnx")
    sources = _sources(timed, onnx.load_model(saved, load_external_data=False))

    times: dict[str, float] = defaultdict(float)
    for name, own in seconds.items():
        shares: list[_Cost] = []
        for node in sources.get(name, ()):
            inner = parts.get(node.name) if has_library else None
            unknown = _Cost(layers_of(node) or [""], 0, 0)
            shares += [costs.get(each.name, unknown) for each in inner or [node]]
        for layer, share in _split(shares):
            times[layer] += own * share
    parameters, work = Counter[str](), Counter[str]()
    for cost in costs.values():
        for layer in cost.layers:
            parameters[layer] += cost.parameters // len(cost.layers)
            work[layer] += cost.multiply_adds // len(cost.layers)
    return tuple(
        LayerCost(layer=n, seconds=times[n], parameters=parameters[n], multiply_adds=work[n])
        for n in dict.fromkeys([*work, *times])
        if times[n] or parameters[n] or work[n]
    )


def _opened(path: Path) -> ir.Model:
    """Load a model with a name of its own for each node, as a profile goes by those."""
    model = load_model(path)
    nodes, names = list(nested_nodes(model.graph)), Names(model)
    has_layers = any(map(layers_of, nodes))
    for node in nodes:
        layers = layers_of(node) if has_layers else (node_label(node),)
        node.name = names.fresh("node")
        set_layers(node, layers)
    return model


def _inline(model: ir.Model, keeps_groups: bool) -> Mapping[ir.Node, list[ir.Node]]:
    functions = model.functions.items()
    wanted = {key: f for key, f in functions if not (keeps_groups and is_group_domain(f.domain))}
    return inline_functions(model, Names(model), wanted)


def _static_costs(model: ir.Model, setup: SessionSetup, feed: Feed) -> dict[str | None, _Cost]:
    precomputed = set().union(*map(constant_derived, nested_graphs(model.graph)))
    facts, shapes = Facts(model), node_shapes(setup, feed)
    parameters = _parameters(model, precomputed)
    costs = {}
    for node in nested_nodes(model.graph):
        work = 0
        for profiled, results in () if node in precomputed else shapes.get(node.name or "", ()):
            # A profile lacks the weights that onnxruntime has packed, whose shapes are fixed.
            inputs = list(profiled)
            for index, value in enumerate(node.inputs):
                shape = () if value is None else facts[value].shape
                sizes = tuple(size for size in shape or () if isinstance(size, int))
                if sizes == shape and inputs[index : index + 1] != [sizes]:
                    inputs.insert(index, sizes)
            work += multiply_adds(node, inputs, results)
        costs[node.name] = _Cost(layers_of(node) or [""], parameters[node], work)
    return costs


def _parameters(model: ir.Model, precomputed: set[ir.Node]) -> Counter[ir.Node]:
    """A weight counts once, for the first node that applies it to data."""

    def readers(node: ir.Node) -> list[ir.Node]:
        return [user for value in node.outputs for user in users(value) if node in precomputed]

    counts = Counter[ir.Node]()
    for value in (value for graph in nested_graphs(model.graph) for value in defined_values(graph)):
        tensor = value.const_value if value.is_initializer() else constant_tensor(value)
        if tensor is not None and tensor.size > 1 and tensor.dtype not in _SIZES_AND_FLAGS:
            applying = (n for n in reachable(users(value), readers) if n not in precomputed)
            if (first := next(applying, None)) is not None:
                counts[first] += tensor.size
    return counts


def _sources(model: ir.Model, as_run: onnx.ModelProto) -> dict[str, list[ir.Node]]:
    """Return the nodes of the model that each of onnxruntime's stands for."""
    values = {value.name: value for node in nested_nodes(model.graph) for value in node.outputs}
    values |= {node.name: node.outputs[0] for node in nested_nodes(model.graph) if node.outputs}
    nodes = [node for graph in graphs_and_functions(as_run) for node in graph.node]
    results = {node.name: _results_of(node, values) for node in nodes}
    fused = varying_values(model.graph).difference(*results.values())

    def fused_into(node: ir.Node) -> Iterator[ir.Node]:
        return filter(None, (value.producer() for value in operands(node) if value in fused))

    found: dict[str, list[ir.Node]] = {}
    of_reader: dict[str, list[ir.Node]] = {}
    for node in reversed(nodes):
        own = reachable(filter(None, (v.producer() for v in results[node.name])), fused_into)
        # A node with only new results, such as a change of layout, works for its reader.
        found[node.name] = own or next(filter(None, map(of_reader.get, node.output)), [])
        of_reader |= dict.fromkeys(node.input, found[node.name])
    return found


def _results_of(node: onnx.NodeProto, values: Mapping[str | None, ir.Value]) -> list[ir.Value]:
    """Where onnxruntime changes the layout of a result, its node's name starts with an old one."""
    if kept := [values[name] for name in node.output if name and name in values]:
        return kept
    stem = node.name
    while stem and stem not in values:
        stem = stem.rpartition("_")[0]
    return [values[stem]] if stem else []


def _split(costs: Sequence[_Cost]) -> Iterator[tuple[str, float]]:
    """Yield layers with shares that add up to 1."""
    costs = costs or [_Cost([""], 0, 0)]
    total = sum(cost.multiply_adds for cost in costs)
    for cost in costs:
        share = cost.multiply_adds / total if total else 1 / len(costs)
        yield from ((layer, share / len(cost.layers)) for layer in cost.layers)
