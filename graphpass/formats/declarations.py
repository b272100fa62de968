"""A graph may declare a value twice: as an input and an output, or as two outputs.

onnx-ir keeps one declaration for each value, the last. onnxruntime goes by the first.
"""

from __future__ import annotations

import copy
from typing import NamedTuple, TypeAlias

import onnx

from graphpass.formats.protos import graphs_and_functions


class Passthrough(NamedTuple):
    """An input of the main graph that is also an output, and is declared otherwise there."""

    as_input: onnx.ValueInfoProto
    as_output: onnx.ValueInfoProto


Passthroughs: TypeAlias = dict[str, Passthrough]


def unify_declarations(model: onnx.ModelProto) -> Passthroughs:
    """Make each output repeat the first declaration of its value, and return what that hides."""
    inputs = {info.name: info for info in model.graph.input}
    hidden = {
        info.name: copy.deepcopy(Passthrough(inputs[info.name], info))
        for info in model.graph.output
        if info.name in inputs and info != inputs[info.name]
    }
    for owner in graphs_and_functions(model):
        if isinstance(owner, onnx.GraphProto):
            first = {info.name: info for info in owner.input if info.type.WhichOneof("value")}
            for info in owner.output:
                if info.name in first:
                    info.CopyFrom(first[info.name])
                elif info.type.WhichOneof("value"):
                    first[info.name] = info
    return hidden


def restore_declarations(model: onnx.ModelProto, hidden: Passthroughs) -> None:
    """Give outputs their own declarations back, unless the user has changed the input's."""
    for info in model.graph.output:
        if info.name in hidden and info.type == hidden[info.name].as_input.type:
            info.CopyFrom(hidden[info.name].as_output)
