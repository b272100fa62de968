"""This module writes a model as text that parses back, whole or with references to its weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from graphpass.errors import InputError
from graphpass.formats.protos import tensors
from graphpass.formats.references import WeightIndex
from graphpass.formats.save import external_tensor, to_proto, weight_bytes
from graphpass.formats.text.parse import parse_syntax
from graphpass.formats.text.patches import PREFIX, patch_lines
from graphpass.formats.text.printer import View, is_elided, print_model
from graphpass.formats.weights import replace_tensors, stored_tensors
from graphpass.graph.layers import LAYERS_KEY
from graphpass.graph.state import copy_state
from graphpass.graph.walk import all_graphs, defined_values

_MAX_WEIGHT_BYTES = 2**29  # text takes three times as much, and the parser stops at 2 GiB
_MAX_INLINE_ITEMS = 8
_UNDUMPED_KEYS = re.compile(rf"pkg\.|namespace$|{re.escape(LAYERS_KEY)}$")
"""The first two are mostly stack traces, which outweigh the graph. Comments carry the layers."""


def save_text(model: ir.Model, path: Path) -> Path:
    if weight_bytes(model) > _MAX_WEIGHT_BYTES:
        raise InputError(f"cannot write {path.name}: the weights are too large for text. Use .onnx")
    text = print_model(model)
    try:
        patches = _patches(to_proto(model), text, path.name)
    except InputError as error:
        raise InputError(f"ONNX text cannot hold this model. Use .onnx\n{error}") from error
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write(text)
        file.writelines(f"{line}\n" for line in patches)
    return path


def view_of(model: ir.Model, labels: Mapping[ir.Value, str], index: WeightIndex) -> View:
    large = (tensor for tensor in stored_tensors(model) if tensor.size > _MAX_INLINE_ITEMS)
    found = {id(tensor): index.reference(tensor) for tensor in large}
    return View(labels, {key: reference for key, reference in found.items() if reference})


def dump_text(model: ir.Model, view: View) -> str:
    """Return text that refers to the model's weights, and parses back if it has them all."""
    text = print_model(model, view)
    if any(is_elided(tensor, view) for tensor in stored_tensors(model)):
        return text
    try:
        patches = _patches(_as_dumped(model, view), text, "the dump")
    except InputError:
        # The text can still be read, and must not pass for the model.
        patches = [f"{PREFIX}ONNX text cannot hold all of this model"]
    return text + "".join(f"{line}\n" for line in patches)


def _patches(wanted: onnx.ModelProto, text: str, label: str) -> list[str]:
    parsed = parse_syntax(text, label)
    patches = patch_lines(wanted, parsed)
    if lost := patch_lines(wanted, parsed):
        raise InputError(f"It would lose: {lost[0][:200]}")
    return patches


def _as_dumped(model: ir.Model, view: View) -> onnx.ModelProto:
    """Leave out an exporter's notes for debugging, and the shapes that an edit would outdate."""
    copy = model.clone()
    copy_state(model, copy)

    def bare(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if id(tensor) not in view.references:
            return tensor
        return external_tensor(tensor, "", 0, tensor.name or "")

    replace_tensors(copy, bare)
    for graph in all_graphs(copy):
        holders: list[ir.Graph | ir.Node | ir.Value] = [graph, *graph, *defined_values(graph)]
        for holder in holders:
            for key in list(filter(_UNDUMPED_KEYS.match, holder.metadata_props)):
                del holder.metadata_props[key]
        for node in graph:
            for value in (value for value in node.outputs if not value.is_graph_output()):
                # The type of a custom op's result may be known in no other way.
                value.type, value.shape = value.type if node.domain else None, None
    proto = to_proto(copy)
    for tensor in tensors(proto):
        tensor.ClearField("external_data")  # The text has these right.
    return proto
