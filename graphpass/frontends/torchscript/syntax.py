"""Parsing TorchScript IR as torch prints it, today and in 2018."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

_BLANK = re.compile(r"(?:\s|#[^\n]*)*")
_VALUE = r"%[\w.]+"
_STRING = r'"(?:[^"\\]|\\.)*"'
_ATTRIBUTE_PIECE = re.compile(rf'{_STRING}|[^"]', re.DOTALL)
_PRINTED_TENSOR = re.compile(r"(.*)\[ *(?:CPU|CUDA|Variable\[)\w+\]?\{([\d,]*)\} *\]", re.DOTALL)


class ConversionError(Exception):
    """Something in the text cannot be converted. The importer adds the file and the line."""

    def __init__(self, message: str, offset: int | None = None) -> None:
        super().__init__(message)
        self.offset = offset


@dataclass(frozen=True)
class Definition:
    name: str
    type: str
    offset: int


@dataclass(frozen=True)
class TensorLiteral:
    numbers: tuple[float, ...] | None
    """This is None where the text leaves them out."""
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Statement:
    kind: str
    outputs: list[Definition]
    inputs: list[str]
    attributes: dict[str, Any]
    offset: int
    blocks: list[Block] = field(default_factory=list)


@dataclass(frozen=True)
class Block:
    parameters: list[Definition]
    statements: list[Statement]
    results: list[str]

    def walk(self) -> Iterator[Statement]:
        for statement in self.statements:
            yield statement
            for block in statement.blocks:
                yield from block.walk()


def is_torchscript(text: str) -> bool:
    return _Parser(text).accept(r"graph\s*\(\s*(%|\)\s*[:{])") is not None


def parse_graph(text: str) -> Block:
    parser = _Parser(text)
    parser.expect(r"graph")
    graph = parser.block(closer="return")
    if parser.accept(r"with\b"):
        raise ConversionError(
            "torch's executor has optimized this graph. Print `.inlined_graph` instead",
            parser.position - len("with"),
        )
    parser.expect(r"\Z", "the end of the text")
    return graph


class _Parser:
    """The parser ignores indentation, which a paste does not keep."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.position = 0
        self._visible: set[str] = set()

    def _skip(self) -> int:
        blank = _BLANK.match(self._text, self.position)
        assert blank is not None
        self.position = blank.end()
        return self.position

    def accept(self, pattern: str) -> re.Match[str] | None:
        match = re.compile(pattern).match(self._text, self._skip())
        self.position = match.end() if match else self.position
        return match

    def expect(self, pattern: str, description: str | None = None) -> str:
        if (match := self.accept(pattern)) is None:
            wanted = description or repr(pattern.replace("\\", ""))
            raise ConversionError(f"expected {wanted}", self.position)
        return match[0]

    def block(self, closer: str) -> Block:
        outer = set(self._visible)
        self.expect(r"\(")
        parameters = self._definitions()
        self._define(parameters)
        self.expect(r"\)")
        is_braced = self.expect(r"[:{]", "':'") == "{"
        statements = []
        while not self.accept(closer):
            statements.append(self._statement(closer))
        results = self._uses()
        self.accept(";")
        if is_braced:
            self.expect(r"\}")
        self._visible = outer
        return Block(parameters, statements, results)

    def _statement(self, closer: str) -> Statement:
        outputs = self._definitions()
        self.expect("=", "'='" if outputs else f"a value such as %x, or '{closer}'")
        offset = self._skip()
        kind = self.expect(r"\w+::\w+|\^\w+", "an op such as aten::add")
        if kind.startswith("^"):
            raise ConversionError("a call of Python code cannot be converted", offset)
        attributes = self._attributes() if self.accept(r"\[") else {}
        statement = Statement(kind, outputs, self._uses(), attributes, offset)
        self.accept(r",\s*(?:scope|uses)\b[^\n]*")
        while self.accept(r"block\d+"):
            statement.blocks.append(self.block(closer="->"))
        self._define(outputs)
        return statement

    def _definitions(self) -> list[Definition]:
        definitions = []
        while name := self.accept(_VALUE):
            self.expect(":")
            definitions.append(Definition(name[0][1:], self._type(), name.start()))
            self.accept(",")
        return definitions

    def _define(self, definitions: list[Definition]) -> None:
        for definition in definitions:
            if definition.name in self._visible:
                raise ConversionError(f"%{definition.name} is assigned twice", definition.offset)
            self._visible.add(definition.name)

    def _uses(self) -> list[str]:
        self.expect(r"\(")
        names = []
        while not self.accept(r"\)"):
            name = self.expect(_VALUE, "a value such as %x, or ')'")
            if name[1:] not in self._visible:
                raise ConversionError(f"{name} is not defined", self.position - len(name))
            names.append(name[1:])
            self.accept(",")
        return names

    def _type(self) -> str:
        start = self._skip()
        text = self._until(",)= \t\n#%")
        if not text:
            raise ConversionError("expected a type", start)
        return text

    def _attributes(self) -> dict[str, Any]:
        attributes = {}
        while not self.accept(r"\]"):
            name = self.expect(r"\w+", "an attribute's name")
            self.expect("=")
            start = self._skip()
            try:
                attributes[name] = _literal(self._until(",]"))
            except (ValueError, SyntaxError) as error:
                raise ConversionError("this constant cannot be read", start) from error
            self.accept(",")
        return attributes

    def _until(self, stops: str) -> str:
        """Takes the text up to one of the stops that is outside brackets and strings."""
        start, depth = self.position, 0
        for piece in _ATTRIBUTE_PIECE.finditer(self._text, start):
            if depth == 0 and piece[0] in stops:
                self.position = piece.start()
                return self._text[start : self.position].strip()
            depth += (piece[0] in "([{") - (piece[0] in ")]}")
        raise ConversionError("a bracket from here on is never closed", start)


def _literal(text: str) -> Any:
    if text.startswith('"'):
        return ast.literal_eval(text)
    if text.startswith("<"):
        return TensorLiteral(None)
    if text.startswith("{") and text != "{}":
        return TensorLiteral((_number(text[1:-1]),))
    if printed := _PRINTED_TENSOR.fullmatch(text):
        shape = tuple(int(size) for size in printed[2].split(",") if size)
        words = printed[1].split()
        # Fractions are printed with four decimals, which would make another model.
        is_exact = all(re.fullmatch(r"-?\d+", word) for word in words)
        return TensorLiteral(tuple(map(int, words)) if is_exact else None, shape)
    if annotated := re.fullmatch(r"annotate\(.*?, *(\[.*\]|None)\)", text):
        return _literal(annotated[1])
    if re.fullmatch(r"\[[A-Za-z_][^\]]*\]", text) and not re.search("True|False|None", text):
        return [name.strip() for name in text[1:-1].split(",")]  # These are types.
    if text[:1] in ("[", "(") and "<" not in text:
        return list(ast.literal_eval(text))
    return None if text == "None" else _number(text)


def _number(text: str) -> int | float:
    return int(text) if re.fullmatch(r"\s*-?\d+\s*", text) else float(text)
