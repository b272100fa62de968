"""Passes that users write, and the small view of a pipeline that they are given."""

from __future__ import annotations

import abc
import importlib.metadata
import importlib.util
import itertools
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import onnx_ir as ir

from graphpass.errors import GraphpassError, InputError
from graphpass.formats.validate import validate
from graphpass.graph.layers import Layers, layers_of, set_layers
from graphpass.graph.names import name_everything
from graphpass.graph.order import sort_nodes
from graphpass.graph.walk import all_graphs
from graphpass.passes import base
from graphpass.passes.base import Context
from graphpass.shapes.type_errors import type_errors

ENTRY_POINT_GROUP = "graphpass.passes"


class PassContext:
    """What a custom pass works on. It edits `model` in place, with onnx-ir."""

    def __init__(self, context: Context) -> None:
        self._context = context

    @property
    def model(self) -> ir.Model:
        return self._context.model

    def graphs(self) -> Iterator[ir.Graph]:
        """Yield the main graph, function bodies, and the branches and loop bodies in them."""
        return (scope.graph for scope in self._context.scopes())

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self._context.facts[value].dtype

    def shape(self, value: ir.Value) -> tuple[int | None, ...] | None:
        """Return what is proven of a shape. None stands for a dynamic dim, or an unknown rank."""
        shape = self._context.facts[value].shape
        return None if shape is None else tuple(d if isinstance(d, int) else None for d in shape)

    def count(self, change: str, times: int = 1) -> None:
        """Report a change, for the summary."""
        self._context.count(change, times)

    def remark(self, node: ir.Node, reason: str) -> None:
        """Say why a node was left alone."""
        self._context.remark(node, reason)


class Pass(abc.ABC):
    """The base of a user's pass.

    If the pass is a dataclass, its int, float, bool and str fields are its options.
    """

    @abc.abstractmethod
    def run(self, context: PassContext) -> None: ...


Plugin: TypeAlias = str | os.PathLike[str] | Mapping[str, type[Pass]]
"""A table of passes by name, or a Python file that has one as `PASSES`."""


@dataclass(frozen=True)
class CustomPassAdapter(base.Pass):
    """Runs a user's pass, and restores afterwards what the built-in passes rely on."""

    name: str
    action: Pass

    def run(self, context: Context) -> None:
        model = context.model
        known, sources = set(type_errors(model, context.facts)), _layers_by_reader(model)
        try:
            self.action.run(PassContext(context))
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
                raise  # The command was terminated while the pass ran.
            raise InputError(f"the custom pass {self.name} failed: {_located(error)}") from error
        try:
            name_everything(model)
            validate(model)
            for graph in all_graphs(model):
                sort_nodes(graph)
            _inherit_layers(model, sources)
            context.start_over(model)
        except (GraphpassError, AttributeError, TypeError, ValueError) as error:
            raise InputError(f"the custom pass {self.name} broke the graph: {error}") from error
        for problem in type_errors(model, context.facts):
            if problem not in known:
                raise InputError(f"the custom pass {self.name} broke the graph: {problem}")


_Reader: TypeAlias = tuple[ir.Node | ir.Graph, int]
"""An input of a node, or an output of a graph."""


def _reads(model: ir.Model) -> Iterator[tuple[_Reader, ir.Node]]:
    """Yield each reader with the node that it reads from, from the last reader to the first."""
    for graph in all_graphs(model):
        readers: list[ir.Node | ir.Graph] = [graph, *reversed(graph)]
        for reader in readers:
            values = reader.inputs if isinstance(reader, ir.Node) else graph.outputs
            for index, value in enumerate(values):
                if value is not None and (source := value.producer()) is not None:
                    yield (reader, index), source


def _layers_by_reader(model: ir.Model) -> dict[_Reader, tuple[ir.Node, Layers]]:
    return {reader: (source, layers_of(source)) for reader, source in _reads(model)}


def _inherit_layers(model: ir.Model, former: Mapping[_Reader, tuple[ir.Node, Layers]]) -> None:
    """A new node gets the layers of the one whose place it takes, or else those of its reader."""
    old = {source for source, _ in former.values()}
    for reader, source in _reads(model):
        if source in old or layers_of(source):
            continue
        if reader in former:
            set_layers(source, former[reader][1])
        elif isinstance(reader[0], ir.Node):
            set_layers(source, layers_of(reader[0]))


def table_of(plugin: Plugin) -> Mapping[str, type[Pass]]:
    return plugin if isinstance(plugin, Mapping) else _table_in(Path(plugin))


def custom_passes(
    tables: Iterable[Mapping[str, type[Pass]]], reserved: Iterable[str]
) -> dict[str, type[Pass]]:
    """Collect the passes of installed packages, then those of the plugins."""
    found: dict[str, type[Pass]] = {}
    for name, kind in itertools.chain(_installed(), *(table.items() for table in tables)):
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise InputError(f"{name!r} cannot name a pass. Use letters, digits, '-' and '_'")
        if name in reserved or found.get(name, kind) is not kind:
            raise InputError(f"there are two passes named {name!r}. Rename the custom one")
        if not (isinstance(kind, type) and issubclass(kind, Pass)):
            raise InputError(f"the custom pass {name} is not a subclass of graphpass.Pass")
        found[name] = kind
    return found


def _installed() -> Iterator[tuple[str, type[Pass]]]:
    entries = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    for entry in sorted(entries, key=lambda entry: entry.name):
        try:
            yield entry.name, entry.load()
        except Exception as error:
            raise InputError(
                f"the installed pass {entry.name} ({entry.value}) does not load: {_located(error)}"
            ) from error


def _table_in(path: Path) -> Mapping[str, type[Pass]]:
    spec = importlib.util.spec_from_file_location(f"graphpass_plugin_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path}: there is no such Python file")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses look their module up there
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"the plugin {path} does not load: {_located(error)}") from error
    table = getattr(module, "PASSES", None)
    if not isinstance(table, Mapping) or not table:
        raise InputError(f'the plugin {path} needs a table such as PASSES = {{"my-pass": MyPass}}')
    return table


def _located(error: BaseException) -> str:
    """Describe the error, with the innermost line that is the user's own."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [f for f in frames if not re.search(r"site-packages|^<", f.filename)] or frames
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) or not own:
        return text
    return f"{text} ({own[-1].filename}:{own[-1].lineno})"
