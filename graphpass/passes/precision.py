"""A layer that may multiply in fewer bits carries a mark, until a kernel takes it."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from graphpass.graph.constants import Array
from graphpass.graph.layers import layer_of
from graphpass.graph.names import node_label
from graphpass.graph.scope import Scope
from graphpass.graph.state import Key
from graphpass.kernels.backend import Backend
from graphpass.passes.base import Context, Pass
from graphpass.passes.weights import stored_weight

WIDE = 32
SAFE_BITS = 16
"""With so many, the error hardly depends on the data, so generated inputs can show it."""

NO_KERNEL = "no kernel with rounded products takes it"


@dataclass(frozen=True, kw_only=True, order=True)
class NumberType:
    """What the factors of a product are rounded to. A back end has a table of them."""

    bits: int
    name: str
    input_sizes: Array | None = field(default=None, compare=False, repr=False)
    """In a mark, this may tell how large each feature of the layer's input has been."""

    def __str__(self) -> str:
        return self.name


@dataclass
class Mark:
    wanted: NumberType
    taken: NumberType | None = None
    """A kernel leaves here the type that it multiplies in."""


MARK: Key[Mark] = Key("products", lambda mark: mark.wanted.name)
"""A stored weight has the mark, or else the Softmax or the single op of an attention."""
APPROXIMATE: Key[bool] = Key("approximate")
"""A model with a marked layer is judged by an error budget, and no longer element by element."""


def mark_of(holder: ir.Node | ir.Value) -> Mark | None:
    marked = stored_weight(holder) if isinstance(holder, ir.Value) else holder
    return None if marked is None else MARK.get(marked)


@dataclass(eq=False)
class Layer:
    """All the products with one weight and the lookups in it, or one attention."""

    name: str
    source: str
    """The first node's name, and the layer of the source model that it came from."""
    op_type: str
    holder: ir.Value | ir.Node | None
    """This gets the mark. It is None once the graph is dropped."""
    sites: list[tuple[Scope, list[ir.Node]]]
    """Each has nodes in order, of which only the last has a result that others read."""
    forms: Mapping[NumberType, float] = field(default_factory=dict)
    """The layer gains with these types. Each saves this share of the time of its multiply-adds."""
    obstacle: str | None = None
    """Why there are no forms, or none with fewer bits."""
    depth: int | None = None
    """The multiply-adds for each element of the result. Those of an attention are not known."""
    channels: int = 0
    """The features of the input that a product with weights sums over."""
    weights: int = 0

    @classmethod
    def at(cls, node: ir.Node, *fields: Any, **more: Any) -> Layer:
        return cls(node_label(node), layer_of(node), *fields, **more)


@dataclass(frozen=True)
class MarkLayers(Pass):
    """The pass through which `--precision` learns what a back end can round, and marks that."""

    _marks: Mapping[str, Mark] = field(default_factory=dict)

    @abc.abstractmethod
    def layers(self, context: Context, least_bits: int) -> dict[str, Layer]:
        """Return the layers, by keys that are the same in each run of the passes before."""

    @abc.abstractmethod
    def obstacle(self, backend: Backend, least_bits: int) -> str | None:
        """Say why no layer can be rounded, or its error measured, if that is so."""
