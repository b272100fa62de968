"""From the text of a TorchScript graph to an ONNX model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir

from graphpass.errors import InputError, first_few, suggestion
from graphpass.formats.text.errors import error_at
from graphpass.frontends.pins import declare
from graphpass.frontends.torchscript.aliasing import Tensor
from graphpass.frontends.torchscript.digits import rounded_scalars
from graphpass.frontends.torchscript.emitter import Emitter
from graphpass.frontends.torchscript.interpreter import Interpreter
from graphpass.frontends.torchscript.operators import Unbound, items_of, read
from graphpass.frontends.torchscript.parameters import Parameters, Supplements, plain_name
from graphpass.frontends.torchscript.syntax import Block, ConversionError, parse_graph
from graphpass.graph.builder import Builder
from graphpass.graph.edit import remove_dead_code
from graphpass.graph.names import Names, rename_duplicates
from graphpass.graph.scope import Scope
from graphpass.graph.walk import nested_graphs
from graphpass.shapes.analysis import Facts

_OPSET, _IR_VERSION = 20, 10


def import_torchscript(
    text: str, label: str, supplements: Supplements
) -> tuple[onnx.ModelProto, list[str]]:
    """Returns the model, and notes on what had to be assumed."""
    try:
        source = parse_graph(text)
        model, parameters = _convert(source, supplements)
        proto = ir.serde.serialize_model(model)
    except ConversionError as error:
        if error.offset is None:
            raise InputError(f"{label}: {error}") from error
        raise error_at(text, label, error.offset, str(error)) from error
    except ir.serde.SerdeError as error:
        raise InputError(f"{label}: an op has a setting that is out of range for ONNX") from error
    except RecursionError as error:
        raise InputError(f"{label}: its blocks are nested too deeply") from error
    notes = []
    if parameters.unbound:
        notes.append(
            f"{label} holds no weights, so {len(parameters.unbound)} became inputs "
            f"({first_few(parameters.unbound)}). Give them with --weights"
        )
    if parameters.guessed:
        ranks = ", ".join(f"{rank} for {name}" for name, rank in parameters.guessed.items())
        notes.append(f"{label} does not give every rank. Assumed: {ranks}. Set them with --shape")
    if rounded := rounded_scalars(source, parameters.replaced):
        line = text.count("\n", 0, rounded[0][1]) + 1
        numbers = list(dict.fromkeys(f"{number:g}" for number, _ in rounded))
        notes.append(
            f"{label}:{line}: torch prints a traced scalar with six digits, so some may be lost "
            f"({first_few(numbers)}). Write them out in the text, or script the module"
        )
    return proto, notes


def _convert(source: Block, supplements: Supplements) -> tuple[ir.Model, Parameters]:
    graph = ir.Graph([], [], nodes=[], name="main", opset_imports={"": _OPSET})
    model = ir.Model(graph, ir_version=_IR_VERSION, producer_name="graphpass")
    e = Emitter(Builder(Scope(graph, model.opset_imports, False, Names(model))), Facts(model))
    parameters = Parameters(e, source, supplements)

    names = _unique([parameter.name for parameter in source.parameters], "input")
    arguments = [parameters.argument(*pair) for pair in zip(source.parameters, names, strict=True)]
    results = Interpreter(e, parameters, source).run(source, arguments)
    _check_names(supplements, graph, [parameter.name for parameter in source.parameters])

    named = list(_named_results(e, source, source.results, results))
    taken = {value.name for value in graph.inputs} | set(graph.initializers)
    for name, (_, result) in zip(
        _unique([name for name, _ in named], "output"), named, strict=True
    ):
        output = e.op("Identity", e.tensor(read(result)))
        output.name = f"{name}_out" if name in taken else name
        graph.outputs.append(output)
    if not graph.outputs:
        raise ConversionError("the graph returns no tensor")
    for nested in reversed(list(nested_graphs(graph))):
        remove_dead_code(nested, lambda node: True)
        for value in nested.outputs:
            declare(value, e.facts[value])
    rename_duplicates(model)
    return model, parameters


def _unique(names: list[str], stem: str) -> list[str]:
    """Returns the names as they are in the Python source, where that is unambiguous."""
    plain = [plain_name(name) for name in names]
    counts = Counter(plain)
    numbered = [f"{stem}_{index}" if len(names) > 1 else stem for index in range(len(names))]
    return [
        name if counts[name] == 1 and name and not name.isdecimal() else fallback
        for name, fallback in zip(plain, numbered, strict=True)
    ]


def _named_results(
    e: Emitter, source: Block, names: list[str], results: list[Any]
) -> Iterator[tuple[str, Any]]:
    tuples = {
        s.outputs[0].name: s.inputs for s in source.statements if s.kind.endswith("Construct")
    }
    for name, result in zip(names, results, strict=True):
        if isinstance(result, list | tuple | Unbound):
            items = items_of(e, result)
            parts = tuples.get(name, [])
            yield from _named_results(
                e, source, parts if len(parts) == len(items) else [""] * len(items), items
            )
        elif isinstance(result, Tensor | ir.Value | int | float):
            yield name, result


def _check_names(supplements: Supplements, graph: ir.Graph, written: list[str]) -> None:
    inputs = [value.name or "" for value in graph.inputs]
    for name in (*supplements.pins.shapes, *supplements.dtypes):
        if name not in (*inputs, *written, *graph.initializers, "*"):
            raise ConversionError(f"the graph has no input {name!r}. {suggestion(name, inputs)}")
