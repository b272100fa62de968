"""This module reads ONNX text, with errors that say where."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import partial

import onnx
from google.protobuf import text_format

from graphpass.errors import InputError, suggestion
from graphpass.formats.protos import bodies
from graphpass.formats.text.errors import error_at
from graphpass.formats.text.layer_comments import LAYER_COMMENT, apply_layer_comments
from graphpass.formats.text.patches import PATCH, Patcher, UndoesEditError

DEFAULT_OPSET = 21
_DEFAULT_IR_VERSION = 10

_BLANK = r"(?:\s|#[^\n]*+)*+"
_NAME = r'(?:[^\W\d]\w*|"[^"\n]*")'
_START = re.compile(rf"{_BLANK}(?:<{_BLANK}\w+{_BLANK}:|{_NAME}{_BLANK}\()")
_POSITION = re.compile(r"line: (\d+) column: (\d+)")
_ESCAPE = re.compile(r"\\u\{([0-9a-f]{1,5})\}|\\.")
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*+"|#[^\n]*')
_WORD = re.compile(rf"{_STRING_OR_COMMENT.pattern}|(\w+)")
_PATCH_LINE = re.compile(r"^[ \t]*(#patch-\d+ .*)$", re.MULTILINE)


def is_onnx_text(text: str) -> bool:
    return _START.match(text) is not None


def parse_text(text: str, label: str) -> onnx.ModelProto:
    if not text.isascii():  # ONNX's parser takes such names only in quotes
        text = _WORD.sub(lambda m: f'"{m[1]}"' if m[1] and not m[1].isascii() else m[0], text)
    model = parse_syntax(text, label)
    if "#patch-" in text:
        _apply_patches(model, text, label)
    if LAYER_COMMENT in text:
        apply_layer_comments(model, text, _unescaped)
    model.ir_version = model.ir_version or _DEFAULT_IR_VERSION
    if not model.opset_import:
        model.opset_import.add(domain="", version=DEFAULT_OPSET)
    checker = _NameChecker(text, label)
    checker.graph(model.graph, set())
    for function in model.functions:
        checker.nodes(function.node, set(function.input), function.output)
    return model


def _apply_patches(model: onnx.ModelProto, text: str, label: str) -> None:
    patcher = Patcher(model)
    for line in _PATCH_LINE.finditer(text):
        fail = partial(error_at, text, label, line.start(1))
        if (patch := PATCH.match(line[1])) is None:
            raise fail("a newer graphpass wrote this. Upgrade")
        try:
            patcher.apply(patch["text"], patch["checksum"])
        except text_format.ParseError as error:
            raise fail("this patch is damaged, or stands for what text cannot hold") from error
        except UndoesEditError:
            raise fail("this patch would undo an edit. Remove its line to keep the edit") from None


def parse_syntax(text: str, label: str) -> onnx.ModelProto:
    if "\\u{" in text:
        # A line break would end a comment.
        text = _STRING_OR_COMMENT.sub(lambda m: m[0] if m[0][0] == "#" else _unescaped(m[0]), text)
    try:
        return onnx.parser.parse_model(text)
    except onnx.parser.ParseError as error:
        report = error.args[0]
        report = report.decode(errors="replace") if isinstance(report, bytes) else str(report)
        if (position := _POSITION.search(report)) is None:
            raise InputError(f"{label}: {report}") from error
        lines = text.split("\n", int(position[1]))[: int(position[1])]
        before = lines[-1].encode()[: int(position[2]) - 1].decode(errors="ignore")
        offset = sum(len(line) + 1 for line in lines[:-1]) + len(before)
        message = report.splitlines()[-1].rstrip(".")
        if text.startswith("...", offset):
            message = "this weight was left out, as no file held it. Use `dump --folder`"
        raise error_at(text, label, offset, message) from error
    except (ValueError, IndexError, RuntimeError) as error:
        raise InputError(
            f"{label}: a number cannot be read or is out of range ({error})"
        ) from error


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda m: chr(int(m[1], 16)) if m[1] else m[0], text)


class _NameChecker:
    """The parser accepts undefined values, double assignments and misspelt ops."""

    def __init__(self, text: str, label: str) -> None:
        self._text, self._label = text, label

    def graph(self, graph: onnx.GraphProto, outer: set[str]) -> None:
        given = {value.name for value in graph.input} | {t.name for t in graph.initializer}
        given |= {tensor.values.name for tensor in graph.sparse_initializer}
        self.nodes(graph.node, given, [value.name for value in graph.output], outer)

    def nodes(
        self,
        nodes: Iterable[onnx.NodeProto],
        given: set[str],
        results: Iterable[str],
        outer: Iterable[str] = (),
    ) -> None:
        defined = set(given)
        for name in (name for node in nodes for name in node.output if name):
            if name in defined:
                raise self._error(name, f"{name!r} is assigned twice", r"[^=()\n]*=", last=True)
            defined.add(name)
        visible = {*defined, *outer, ""}
        for name in (*(name for node in nodes for name in node.input), *results):
            if name not in visible:
                hint = suggestion(name, visible - {""}, or_list=False)
                raise self._error(name, f"{name!r} is not defined. {hint}".strip())
        for node in nodes:
            if node.domain == "" and not onnx.defs.has(node.op_type):
                self._refuse_misspelling(node.op_type)
            for body in bodies(node):
                self.graph(body, visible)

    def _refuse_misspelling(self, op_type: str) -> None:
        """An op that is like none of ONNX's may be one of the runtime's own, and passes."""
        known = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
        if len(op_type) < 16 and (hint := suggestion(op_type, known, or_list=False)):
            raise self._error(op_type, f"ONNX has no op {op_type!r}. {hint}")

    def _error(self, name: str, message: str, then: str = "", last: bool = False) -> InputError:
        pattern = rf'(?<![\w."])("?{re.escape(name)}"?)(?![\w."])(?={then})|#[^\n]*'
        places = [match.start(1) for match in re.finditer(pattern, self._text) if match[1]]
        if not places:
            return InputError(f"{self._label}: {message}")
        return error_at(self._text, self._label, places[-1 if last else 0], message)
