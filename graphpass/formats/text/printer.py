"""This module prints a model in ONNX's textual syntax, one declaration or node to a line."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphpass.formats.maps import map_parts
from graphpass.formats.references import Reference
from graphpass.formats.text.ci_commands import without_ci_commands
from graphpass.formats.text.layer_comments import LAYER_COMMENT
from graphpass.graph.layers import Layers, layers_of
from graphpass.graph.state import Holder, describe_state
from graphpass.graph.walk import users

_INDENT = "  "
_ESCAPE = "\\u{{{:x}}}"
_MAX_UNSTORED_ITEMS = 64
_ITEMS_PER_LINE = 8
_CHUNK_ITEMS = _ITEMS_PER_LINE * 2**13
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_KEYWORDS = frozenset(
    {t.name.lower() for t in ir.DataType}
    | {"seq", "map", "optional", "sparse_tensor", "opaque", "inf", "infinity", "nan"}
)
_BY_BITS = {ir.DataType.FLOAT16: np.uint16, ir.DataType.BFLOAT16: np.uint16}
_LISTS = {
    ir.AttributeType.INTS,
    ir.AttributeType.FLOATS,
    ir.AttributeType.STRINGS,
}


@dataclass(frozen=True)
class View:
    """What a dump shows. Its comments give layers, types, and the state that passes attach."""

    labels: Mapping[ir.Value, str]
    references: Mapping[int, Reference]
    """These go by the `id` of a tensor. A large one that has none is elided."""
    shows: Callable[[ir.Node], bool] | None = None
    """Only these nodes are printed, with the weights and functions that they use."""


def print_model(model: ir.Model, view: View | None = None) -> str:
    """The text may parse to less than all of the model: see `patches`."""
    return "".join(f"{line}\n" for line in _Printer(view).model(model))


def is_elided(tensor: ir.TensorProtocol, view: View) -> bool:
    return tensor.size > _MAX_UNSTORED_ITEMS and id(tensor) not in view.references


class _Printer:
    def __init__(self, view: View | None) -> None:
        self._view = view
        self._labels = view.labels if view else None
        self._shows = view.shows if view else None
        self._layers: Layers = ()
        """The layers that the last comments have named."""
        self._called: set[ir.OperatorIdentifier] = set()

    def model(self, model: ir.Model) -> Iterator[str]:
        header = [f"ir_version: {model.ir_version}", _opsets(model.opset_imports)]
        names = ("producer_name", "producer_version", "domain")
        header += [f"{n}: {_string(text)}" for n in names if (text := getattr(model, n))]
        yield f"<{', '.join(header)}>"
        yield from self._state_lines(model)
        yield from self._graph(model.graph)
        is_whole, self._shows = self._shows is None, None
        for identifier, function in model.functions.items():
            if is_whole or identifier in self._called:
                yield ""
                yield from self._function(function)

    def _graph(self, graph: ir.Graph) -> Iterator[str]:
        name = graph.name or ""
        name = name if _is_plain(name) else "graph"
        inputs = [self._declaration(value, True) for value in graph.inputs]
        outputs = [self._declaration(value, False) for value in graph.outputs]
        yield from _signature(name, inputs, outputs)
        weights = [v for v in graph.initializers.values() if not v.is_graph_input()]
        if self._shows is not None:
            weights = [value for value in weights if any(map(self._shows, users(value)))]
        declared = [self._declaration(value, True) for value in weights]
        yield from self._body(graph, declared)

    def _function(self, function: ir.Function) -> Iterator[str]:
        header = [f"domain: {_string(function.domain)}", _opsets(function.opset_imports)]
        if function.overload:
            header.append(f"overload: {_string(function.overload)}")
        yield f"<{', '.join(header)}>"
        parameters = [
            _name(name) if attribute.value is None else self._attribute(attribute)
            for name, attribute in function.attributes.items()
        ]
        title = _name(function.name) + (f" <{', '.join(parameters)}>" if parameters else "")
        inputs, outputs = (
            [_name(value.name) for value in values]
            for values in (function.inputs, function.outputs)
        )
        *lines, last = _signature(title, inputs, outputs)
        yield from (*lines, last + self._comment(function.inputs))
        yield from self._body(function.graph, [], declares_values=False)

    def _body(
        self, graph: ir.Graph, declared: list[str], declares_values: bool = True
    ) -> Iterator[str]:
        yield from self._state_lines(graph)  # a function's state is that of its graph
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values()]):
            yield from self._state_lines(value)
        if self._labels is None and declares_values:
            inner = (v for node in graph for v in node.outputs if not v.is_graph_output())
            declared += [self._declaration(v, False) for v in inner if v.name and _type(v)]
        if declared:
            yield from ("<", *_items(declared), ">")
        yield "{"
        for node in filter(self._shows, graph) if self._shows else graph:
            yield from self._layer_comments(node)
            yield from _indented(self._node(node))
        yield "}"

    def _layer_comments(self, node: ir.Node) -> Iterator[str]:
        layers = layers_of(node)
        # Exporters leave many constants out of the layer around them.
        if self._view and layers != self._layers and (layers or node.op_type != "Constant"):
            self._layers = layers
            for layer in layers or [""]:
                yield f"{_INDENT}{LAYER_COMMENT} {_escaped(layer)}".rstrip()

    def _node(self, node: ir.Node) -> str:
        self._called.add(node.op_identifier())
        parts = [f"[{_name(node.name)}]"] if node.name else []
        parts += [", ".join(_name(value.name) for value in node.outputs), "="]
        op = ".".join(filter(None, (node.domain, node.op_type)))
        if not all(_IDENTIFIER.fullmatch(part) for part in op.split(".")):
            op = "unprintable.Op"
        parts.append(op + (f":{node.overload}" if _is_plain(node.overload) else ""))
        attributes = [text for a in node.attributes.values() if (text := self._attribute(a))]
        inputs = f"({', '.join(_name(value.name if value else None) for value in node.inputs)})"
        comment = self._comment(node.outputs)
        holders: list[Holder] = [node, *node.outputs]
        for holder in holders:
            comment += "".join(f"  {line}" for line in self._state_lines(holder))
        if any("\n" in text for text in attributes):
            return "\n".join([f"{' '.join(parts)} {inputs} <{comment}", *_items(attributes), ">"])
        parts += [f"<{', '.join(attributes)}>"] if attributes else []
        return f"{' '.join(parts)} {inputs}{comment}"

    def _comment(self, values: Iterable[ir.Value]) -> str:
        labels = [self._labels.get(value, "?") for value in values] if self._labels else []
        if len(labels) > 2 and len(set(labels)) == 1:
            return f"  # {len(labels)} x {_escaped(labels[0])}"
        return f"  # {_escaped(', '.join(labels))}" if labels else ""

    def _state_lines(self, holder: Holder) -> Iterator[str]:
        if self._labels is None:
            return
        for text in describe_state(holder):
            prefix = f"{holder.name}: " if isinstance(holder, ir.Value) else ""
            yield "# " + (prefix + text).encode("unicode_escape").decode()

    def _attribute(self, attribute: ir.Attr) -> str:
        """Return the attribute's text, which is empty for what the syntax cannot say."""
        name, kind, value = attribute.name, attribute.type, attribute.value
        typed = f"{name}: {kind.name.lower()}"
        if not _IDENTIFIER.fullmatch(name):
            return ""
        if attribute.ref_attr_name is not None:
            return f"{typed} = @{_name(attribute.ref_attr_name)}"
        if kind in _LISTS:
            return f"{name if value else typed} = [{', '.join(map(_literal, value))}]"
        if kind in (ir.AttributeType.INT, ir.AttributeType.FLOAT, ir.AttributeType.STRING):
            return f"{name} = {_literal(value)}"
        if kind == ir.AttributeType.TENSOR:
            data = self._data(value)
            # The parser would take a type without this sign and braces for a type attribute.
            return f"{name} = {_tensor_type(value)} {'' if data[0] == '{' else '= '}{data}"
        if kind == ir.AttributeType.GRAPH:
            return f"{name} = " + "\n".join(self._graph(value))
        return ""

    def _declaration(self, value: ir.Value, with_data: bool) -> str:
        tensor = value.const_value if with_data and value.is_initializer() else None
        if tensor is None:
            return f"{_type(value)} {_name(value.name)}".lstrip()
        return f"{_tensor_type(tensor)} {_name(value.name)} = {self._data(tensor)}"

    def _data(self, tensor: ir.TensorProtocol) -> str:
        if self._view and (reference := self._view.references.get(id(tensor))):
            entries = reference._asdict().items()
            return f"[{', '.join(f'{_string(key)}: {_string(str(v))}' for key, v in entries)}]"
        if self._view and is_elided(tensor, self._view):
            return "{...}"
        array = tensor.numpy().ravel()
        if tensor.dtype in _BY_BITS:
            array = array.view(_BY_BITS[tensor.dtype])
        if tensor.dtype == ir.DataType.STRING:
            return f"{{{', '.join(map(_literal, array.tolist()))}}}"
        if array.dtype.kind not in "biuf" or array.dtype.type.__module__ != "numpy":
            return "{}"  # packed and complex types are left to a patch
        lines = []
        for start in range(0, array.size, _CHUNK_ITEMS):
            chunk = array[start : start + _CHUNK_ITEMS]
            items = (chunk.astype(np.uint8) if chunk.dtype == bool else chunk).astype(str).tolist()
            starts = range(0, len(items), _ITEMS_PER_LINE)
            lines += [", ".join(items[i : i + _ITEMS_PER_LINE]) for i in starts]
        return "{\n" + ",\n".join(lines) + "}" if len(lines) > 1 else f"{{{''.join(lines)}}}"


def _signature(title: str, inputs: list[str], outputs: list[str]) -> list[str]:
    line = f"{title} ({', '.join(inputs)}) => ({', '.join(outputs)})"
    if len(line) <= 100:
        return [line]
    return [f"{title} (", *_items(inputs), ") => (", *_items(outputs), ")"]


def _indented(text: str) -> list[str]:
    return [_INDENT + text.replace("\n", f"\n{_INDENT}")]


def _items(texts: list[str]) -> list[str]:
    return _indented(",\n".join(texts)) if texts else []


def _opsets(imports: Mapping[str, int]) -> str:
    return f"opset_import: [{', '.join(f'{_string(d)}: {v}' for d, v in imports.items())}]"


def _type(value: ir.Value) -> str:
    def nested(kind: ir.TypeProtocol | ir.DataType | None) -> str:
        if isinstance(kind, ir.SequenceType | ir.OptionalType):
            wrapper = "seq" if isinstance(kind, ir.SequenceType) else "optional"
            return f"{wrapper}({inner})" if (inner := nested(kind.elem_type)) else ""
        if (parts := map_parts(kind)) is not None:
            key, item = parts
            return f"map({key.name.lower()}, {inner})" if (inner := _type(item)) else ""
        if not isinstance(kind, ir.TensorType | ir.SparseTensorType):
            return ""
        if kind.dtype == ir.DataType.UNDEFINED:
            return ""
        dense = _shaped(kind.dtype, value.shape)
        return dense if isinstance(kind, ir.TensorType) else f"sparse_tensor({dense})"

    return nested(value.type)


def _tensor_type(tensor: ir.TensorProtocol) -> str:
    return _shaped(tensor.dtype, ir.Shape(tensor.shape.numpy()))


def _shaped(dtype: ir.DataType, shape: ir.Shape | None) -> str:
    """`float` is a scalar, and `float[]` is of unknown rank."""
    if shape is not None and not len(shape):
        return dtype.name.lower()
    dims = (d if isinstance(d, int) else _name(d.value) if d.value else "?" for d in shape or ())
    return f"{dtype.name.lower()}[{','.join(map(str, dims))}]"


def _is_plain(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(name)) and name.lower() not in _KEYWORDS


def _name(name: str | None) -> str:
    return name if name and _is_plain(name) else _string(name or "")


def _escaped(text: str) -> str:
    """The syntax has no escape for what would end a line or steer its reader, so this is ours."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else _ESCAPE.format(ord(c)) for c in text)
    return without_ci_commands(text, _ESCAPE)


def _string(text: str) -> str:
    return _escaped('"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"')


def _literal(value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return _string(value)
    if isinstance(value, float):
        return str(np.float32(value)) if math.isfinite(value) else str(value)
    return str(value)
