"""onnx-ir lacks map types, so in memory each is an opaque type whose name spells it out."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir
from google.protobuf import text_format

from graphpass.formats.protos import graphs_and_functions

_DOMAIN = "graphpass.map"


def hide_maps(model: onnx.ModelProto) -> None:
    for declared in _types(model):
        _hide(declared)


def restore_maps(model: onnx.ModelProto) -> None:
    for declared in map(_innermost, _types(model)):
        if declared.opaque_type.domain == _DOMAIN:
            declared.map_type.CopyFrom(_parse(declared.opaque_type.name))


def map_parts(kind: object) -> tuple[ir.DataType, ir.Value] | None:
    """Return the key type of a map, and a value that has the type and shape of its items."""
    if not isinstance(kind, ir.OpaqueType) or kind.domain != _DOMAIN:
        return None
    parsed = _parse(kind.name or "")
    item = onnx.ValueInfoProto(type=parsed.value_type)
    _hide(item.type)
    return ir.DataType(parsed.key_type), ir.serde.deserialize_value_info_proto(item, None)


def _hide(declared: onnx.TypeProto) -> None:
    inner = _innermost(declared)
    if inner.HasField("map_type"):
        name = text_format.MessageToString(inner.map_type, as_one_line=True)
        inner.opaque_type.CopyFrom(onnx.TypeProto.Opaque(domain=_DOMAIN, name=name))


def _parse(name: str) -> onnx.TypeProto.Map:
    return text_format.Parse(name, onnx.TypeProto.Map())


def _innermost(declared: onnx.TypeProto) -> onnx.TypeProto:
    """Return the type inside any sequences and optionals."""
    while (wrapper := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, wrapper).elem_type
    return declared


def _types(model: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    for owner in graphs_and_functions(model):
        yield from (info.type for info in owner.value_info)
        attributes = [attribute for node in owner.node for attribute in node.attribute]
        if isinstance(owner, onnx.GraphProto):
            yield from (info.type for info in (*owner.input, *owner.output))
        else:
            attributes.extend(owner.attribute_proto)
        for attribute in attributes:
            if attribute.type == onnx.AttributeProto.TYPE_PROTO:
                yield attribute.tp
            elif attribute.type == onnx.AttributeProto.TYPE_PROTOS:
                yield from attribute.type_protos
