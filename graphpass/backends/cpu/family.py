"""A kernel family is an anchor with its pass, a C unit, and a row in `families/table.py`."""

from __future__ import annotations

import abc
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

import onnx_ir as ir

from graphpass.backends.cpu.isa import Needs, in_words, meets
from graphpass.graph.scope import Scope
from graphpass.graph.walk import is_used
from graphpass.kernels.loop import MAX_RANK
from graphpass.kernels.types import UnsupportedError
from graphpass.ops import versions
from graphpass.ops.contrib import contrib_op
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.base import Context, Pass
from graphpass.shapes.analysis import Facts


@dataclass(frozen=True)
class Family:
    """A family's C is the unit `csrc/UNIT/UNIT.c`.

    The unit defines the function `gp_run_UNIT`. If the family has an anchor, `UNIT.h` beside it
    declares the struct `gp_UNIT_parameters`, with a member for each of the anchor's parameters.
    """

    unit: str
    passes: Mapping[str, type[Pass]] = field(default_factory=dict)
    """These find its ops in a graph. They go by these names in a pipeline."""
    shared_units: tuple[str, ...] = ()
    """The family calls into these files of `csrc`, which other families use too."""
    parts: tuple[str, ...] = ()
    """These units lie beside its own, and are compiled with it."""

    @property
    def header(self) -> str:
        return f"{self.unit}/{self.unit}.h"

    @property
    def sources(self) -> tuple[str, ...]:
        own = (f"{self.unit}/{name}.c" for name in (self.unit, *self.parts))
        return (*own, *self.shared_units)


@dataclass(frozen=True)
class Structs:
    """As a parameter of an anchor, it becomes a list of C structs with these members."""

    type_name: str
    items: Sequence[dict[str, object]]


class AnchorPass(Pass):
    """A pass that turns ops into the anchors of one family, wherever a kernel can follow."""

    def alternatives(self) -> Sequence[Self | None]:
        return [None]  # onnxruntime's own kernel may win

    def run(self, context: Context) -> None:
        if not context.target.has_kernels:
            return
        for scope in context.scopes():
            if scope.opset >= versions.INTEGER_CONSTANTS:  # a body needs them to unpack weights
                self.run_on(context, scope)

    @abc.abstractmethod
    def run_on(self, context: Context, scope: Scope) -> None: ...


class OpPass(AnchorPass):
    """A pass that makes an anchor of each node of some types, or says why it cannot."""

    op_types: ClassVar[frozenset[tuple[str, str]]]
    """The ops that it takes, each as its domain and its name."""

    def run_on(self, context: Context, scope: Scope) -> None:
        for node in list(scope.graph):
            is_own = (node.domain, standard_op(node) or contrib_op(node)) in self.op_types
            if (
                not is_own
                or node.op_identifier() in context.model.functions
                or not is_used(node.outputs[0])
            ):
                continue
            try:
                self.take(context, scope, node)
                context.count(f"{node.op_type} taken")
            except UnsupportedError as error:
                context.remark(node, f"kernels do not support {error}")

    @abc.abstractmethod
    def take(self, context: Context, scope: Scope, node: ir.Node) -> None:
        """Raise `UnsupportedError` before anything has changed."""


def require(condition: object, what_else: str) -> None:
    if not condition:
        raise UnsupportedError(what_else)


def require_handled(
    node: ir.Node, inputs: int, attributes: Collection[str], defaults: Mapping[str, object]
) -> None:
    """Refuse what a node has beyond its first `inputs`, these attributes and those defaults.

    onnxruntime's own ops gain inputs and attributes with every release, and keep their version.
    """
    require(not any(node.inputs[inputs:]), f"an input beyond the first {inputs}")
    for name in node.attributes:
        is_default = name in defaults and attribute(node, name) == defaults[name]
        require(name in attributes or is_default, f"the attribute {name}")


def require_features(context: Context, needs: Needs, what: str) -> None:
    require(meets(context.target.backend.features, needs), f"{what} without {in_words(needs)}")


def require_floats(facts: Facts, *values: ir.Value | None) -> None:
    known = (facts[value] for value in values if value is not None)
    require(
        all(fact.dtype == ir.DataType.FLOAT and 0 < (fact.rank or 0) <= MAX_RANK for fact in known),
        "operands that are not known to be float32 tensors",
    )
