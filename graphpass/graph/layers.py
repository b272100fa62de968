"""Each node remembers the layers of the source model that it came from.

A layer is a module's path with dots, such as `encoder.layer.0.attention`, and holds those whose
paths go on from it. An exporter tells it in a node's metadata or its name. A node that a pass has
built has metadata of ours, which is saved with the model.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import TypeAlias

import onnx_ir as ir

Layers: TypeAlias = tuple[str, ...]

LAYERS_KEY = "graphpass.layers.1"
"""This metadata has a layer on each line. The number is the version of that format."""
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def layers_of(node: ir.Node) -> Layers:
    stored = node.metadata_props.get(LAYERS_KEY)
    return _exported(node) if stored is None else tuple(filter(None, stored.split("\n")))


def layers_of_all(nodes: Iterable[ir.Node]) -> Layers:
    return tuple(dict.fromkeys(layer for node in nodes for layer in layers_of(node)))


def set_layers(node: ir.Node, layers: Layers) -> None:
    """Call this once the node has its name, as nothing is stored that the name tells."""
    if layers == _exported(node):
        node.metadata_props.pop(LAYERS_KEY, None)
    else:
        node.metadata_props[LAYERS_KEY] = "\n".join(layers)


def layer_of(node: ir.Node) -> str:
    """Return the one layer by which a message places a node, which is empty if it has none."""
    return enclosing(layers_of(node))


def enclosing(layers: Layers) -> str:
    """Return the innermost layer that holds them all, or else the first."""
    levels = zip(*map(ancestors, layers), strict=False)
    shared = [level[0] for level in levels if len(set(level)) == 1]
    return "".join(shared[-1:] or layers[:1])


def ancestors(layer: str) -> Iterator[str]:
    """Yield the layers that hold one, from the outermost to itself."""
    parts = layer.split(".")
    return (".".join(parts[:count]) for count in range(1, len(parts) + 1))


def matching_layer(layer: str, pattern: str) -> str | None:
    """Return the outermost layer that holds this one and matches a glob."""
    dotted = pattern.strip("/").replace("/", ".")
    matches = (each for each in ancestors(layer) if each == dotted or fnmatchcase(each, dotted))
    return next(matches, None)


def layers_in_call(call: ir.Node, body: Iterable[ir.Node]) -> Callable[[ir.Node], Layers]:
    """Return what gives the layers of a function's node within one of its calls.

    Equal groups share one body, which has the layers of the first. A call lists its own in the
    same order.
    """
    outer, inner = layers_of(call), layers_of_all(body)
    if not outer or all(set(outer).intersection(ancestors(layer)) for layer in inner):
        return lambda node: layers_of(node) or outer
    if len(inner) != len(outer):
        return lambda node: outer
    renamed = dict(zip(inner, outer, strict=True))
    return lambda node: tuple(renamed.get(each, each) for each in layers_of(node)) or outer


def _exported(node: ir.Node) -> Layers:
    scopes = node.metadata_props.get(_SCOPES_KEY)
    return layers_in_name(node.name or "") if scopes is None else _from_metadata(scopes)


@functools.lru_cache(2**12)
def _from_metadata(scopes: str) -> Layers:
    """This is a list in Python's syntax, and its last entry names the op itself."""
    return tuple(filter(None, re.findall(r"'([^'\n]*)'", scopes)[-2:-1]))


def layers_in_name(name: str) -> Layers:
    return _from_scope(name.rpartition("/")[0])


@functools.lru_cache(2**12)
def _from_scope(scope: str) -> Layers:
    """PyTorch repeats a parent's name before an index, as in `/blocks.0/blocks.0.1`."""
    parts: list[str] = []
    for part in filter(None, re.split(r"[/\n]", scope)):
        if parts and re.fullmatch(rf"{re.escape(parts[-1])}(\.\d+)+", part):
            parts.pop()
        parts.append(part)
    return (".".join(parts),) if parts else ()
