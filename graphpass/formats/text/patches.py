"""Comments carry what ONNX's textual syntax cannot say.

A patch is a `ModelProto` in protobuf's text format that holds only what the parser got wrong, and
the names that lead there. Other tools skip it. One for something that was edited away is unused.

From version 2 on, it has a checksum of what it replaces, so that it never undoes an edit.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Hashable, Iterator
from typing import Any

import onnx
from google.protobuf import text_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from graphpass.formats.text.ci_commands import without_ci_commands

PREFIX = "#patch-2 "
PATCH = re.compile(r"#patch-(?:1|2 (?P<checksum>\w+)) (?P<text>.*)")

_KEYS: dict[str, tuple[str, ...]] = {
    "AttributeProto": ("name",),
    "FunctionProto": ("domain", "name", "overload"),
    "NodeProto": ("output",),
    "TensorProto": ("name",),
    "ValueInfoProto": ("name",),
}
"""The fields that tell an item of a list from the others."""

_DESCENDED = frozenset({"GraphProto", *_KEYS})
_CREATED = frozenset({"attribute", "attribute_proto", "value_info"})
"""The printer leaves out of these lists what it cannot say."""
_DATA_FIELDS = frozenset(
    "raw_data float_data double_data int32_data int64_data uint64_data string_data".split()
)


class UndoesEditError(Exception):
    """The text no longer says what a patch was to replace."""


def patch_lines(wanted: onnx.ModelProto, parsed: onnx.ModelProto) -> list[str]:
    """Return the patches that turn `parsed` into `wanted`, and apply them."""
    patcher, lines = Patcher(parsed), []
    for patch in list(_patches(wanted, parsed)):
        text = text_format.MessageToString(patch, as_one_line=True, as_utf8=False)
        text = without_ci_commands(text, "\\{:03o}")
        lines.append(f"{PREFIX}{patcher.apply(text)} {text}")
    return lines


class Patcher:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._indexes: dict[Hashable, dict[Hashable, Any]] = {}

    def apply(self, text: str, checksum: str | None = None) -> str:
        """Return the checksum of what it replaced. Raises `text_format.ParseError` too."""
        replaced = list(self._apply(self._model, text_format.Parse(text, onnx.ModelProto()), ()))
        found = f"{zlib.crc32(b''.join(replaced)):08x}"
        if replaced and checksum not in (None, found):
            raise UndoesEditError
        return found

    def _apply(self, target: Any, patch: Any, path: tuple[Hashable, ...]) -> Iterator[bytes]:
        """Yield what the text said in the place of each field that is set."""
        for field, value in patch.ListFields():
            found, place = getattr(target, field.name), (*path, field.name)
            if _kind(field) in _KEYS and _is_list(patch, field):
                if place not in self._indexes:
                    self._indexes[place] = {_key(item): item for item in found}
                for item in value:
                    if (match := self._indexes[place].get(key := _key(item))) is not None:
                        yield from self._apply(match, item, (*place, key))
                    elif field.name == "tensors" or (
                        field.name in _CREATED and item.HasField("type")
                    ):
                        found.append(item)
            elif _kind(field) in _DESCENDED and isinstance(value, Message):
                yield from self._apply(found, value, place)
            elif field.name not in _KEYS.get(patch.DESCRIPTOR.name, ()) or found != value:
                yield _said(target, field, value)
                _set(target, field, value)


def _said(message: Any, field: FieldDescriptor, value: Any) -> bytes:
    if field.name == "sparse_initializer":  # The text has these as dense ones.
        names = {sparse.values.name for sparse in value}
        return b"".join(t.SerializeToString() for t in message.initializer if t.name in names)
    is_data = isinstance(message, onnx.TensorProto) and field.name in _DATA_FIELDS
    names = {"data_type", "dims", *_DATA_FIELDS} if is_data else {field.name}
    part = type(message)(**{f.name: own for f, own in message.ListFields() if f.name in names})
    return bytes(part.SerializeToString())


def _kind(field: FieldDescriptor) -> str | None:
    return field.message_type.name if field.message_type else None


def _is_list(message: Any, field: FieldDescriptor) -> bool:
    return hasattr(getattr(message, field.name), "extend")


def _key(item: Any) -> Hashable:
    return repr([getattr(item, name) for name in _KEYS[item.DESCRIPTOR.name]])


def _stub(message: Any, is_listed: bool) -> Any:
    """Return a message with nothing but the fields that identify it."""
    names = _KEYS.get(message.DESCRIPTOR.name, ()) if is_listed else ()
    return type(message)(**{name: getattr(message, name) for name in names})


def _patches(wanted: Any, parsed: Any, is_listed: bool = False) -> Iterator[Any]:
    """Yield a patch for each message that differs, so that each is a short line."""
    own, has_own = _stub(wanted, is_listed), False
    same_data = isinstance(wanted, onnx.TensorProto) and _has_same_data(wanted, parsed)
    for field, value in wanted.ListFields():
        found = getattr(parsed, field.name)
        if (same_data and field.name in _DATA_FIELDS) or _is_same(value, found):
            continue
        if _kind(field) in _KEYS and _is_list(wanted, field):
            by_key = {_key(item): item for item in found}
            for item in value:
                match = by_key.get(_key(item))
                for inner in [item] if match is None else _patches(item, match, is_listed=True):
                    patch = _stub(wanted, is_listed)
                    getattr(patch, field.name).append(inner)
                    yield patch
        elif _kind(field) in _DESCENDED and isinstance(value, Message):
            for inner in _patches(value, found):
                patch = _stub(wanted, is_listed)
                getattr(patch, field.name).CopyFrom(inner)
                yield patch
        elif isinstance(wanted, onnx.TensorProto) and field.name in ("float_data", "double_data"):
            # As numbers, NaNs would lose their bits.
            own.raw_data, has_own = onnx.numpy_helper.to_array(wanted).tobytes(), True
        else:
            _set(own, field, value)
            has_own = True
    if has_own:
        yield own


def _is_same(a: Any, b: Any) -> bool:
    return repr(a) == repr(b) if isinstance(a, float) else bool(a == b)


def _has_same_data(a: onnx.TensorProto, b: onnx.TensorProto) -> bool:
    try:
        first, second = onnx.numpy_helper.to_array(a), onnx.numpy_helper.to_array(b)
    except (ValueError, TypeError):
        return False
    if first.dtype == object:
        return list(a.string_data) == list(b.string_data)
    return first.tobytes() == second.tobytes()


def _set(message: Any, field: FieldDescriptor, value: Any) -> None:
    if isinstance(message, onnx.TensorProto) and field.name in _DATA_FIELDS:
        for name in _DATA_FIELDS:
            message.ClearField(name)
    if _is_list(message, field):
        message.ClearField(field.name)
        getattr(message, field.name).extend(value)
    elif isinstance(value, Message):
        getattr(message, field.name).CopyFrom(value)
    else:
        setattr(message, field.name, value)
