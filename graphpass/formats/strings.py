"""onnx-ir refuses a list of strings that are not UTF-8, such as a vocabulary of byte tokens.

In memory each such string is a marker followed by its bytes in hex.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx

from graphpass.formats.protos import graphs_and_functions

_MARKER = b"\0graphpass.hex:"


def hide_raw_strings(model: onnx.ModelProto) -> None:
    for attribute in _string_lists(model):
        for index, item in enumerate(attribute.strings):
            if item.startswith(_MARKER) or item.decode(errors="ignore").encode() != item:
                attribute.strings[index] = _MARKER + item.hex().encode()


def restore_raw_strings(model: onnx.ModelProto) -> None:
    for attribute in _string_lists(model):
        for index, item in enumerate(attribute.strings):
            if item.startswith(_MARKER):
                attribute.strings[index] = bytes.fromhex(item.removeprefix(_MARKER).decode())


def _string_lists(model: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    for owner in graphs_and_functions(model):
        for node in owner.node:
            yield from (attribute for attribute in node.attribute if attribute.strings)
