"""torch's tensors change in place and share memory. ONNX's values do neither.

A `Tensor` is a cell that holds its current value. A write through one view is carried to the
others only when they are read, so the usual in-place ops leave no trace in the graph.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from graphpass.frontends.torchscript.emitter import Emitter
from graphpass.frontends.torchscript.syntax import ConversionError
from graphpass.graph.builder import Builder
from graphpass.shapes.fact import Fact

_WAY_OUT = "Use the op that returns a new tensor, or clone() first"


@dataclass(eq=False)
class Views:
    """These are the results of one view op, which do not overlap each other."""

    base: Tensor
    project: Callable[[ir.Value], list[ir.Value]] | None
    """This is None if the results may or may not share the base's memory, as with `reshape`."""
    members: list[Tensor] = field(default_factory=list)
    is_stale: bool = False


class Tensor:
    def __init__(
        self,
        emitter: Emitter,
        value: ir.Value,
        origin: Views | None = None,
        home: Builder | None = None,
        is_read_only: bool = False,
    ) -> None:
        self._emitter = emitter
        self._home = home or emitter.builder
        """A value that outlives a branch cannot be computed in it."""
        self._value = value
        self._origin = origin
        self._views: list[Views] = []
        self._written_through: Views | None = None
        self.is_read_only = is_read_only
        """This is set where it is not known what else shares this memory."""

    def view(
        self, values: list[ir.Value], project: Callable[[ir.Value], list[ir.Value]] | None
    ) -> list[Tensor]:
        views = Views(self, project)
        views.members = [Tensor(self._emitter, value, views) for value in values]
        self._views.append(views)
        return views.members

    def read(self) -> ir.Value:
        if self._origin is not None and self._origin.is_stale:
            self._refresh(self._origin)
        if (views := self._written_through) is not None:
            self._written_through = None
            with self._emitter.building_with(self._home):
                self._value = self._with_parts(views)
        return self._value

    def write(self, value: ir.Value) -> None:
        self.read()
        self._value = value
        tensor, through, is_certain = self, None, True
        while True:
            # A write that may only have reached an outer tensor is an error once that is read.
            is_certain = is_certain and (through is None or through.project is not None)
            is_outer = tensor._home is not self._emitter.builder
            if tensor.is_read_only or (is_outer and is_certain):
                raise ConversionError(
                    f"this changes a tensor in place that a branch or a loop shares. {_WAY_OUT}"
                )
            tensor._written_through = through
            tensor._outdate_views(except_for=through)
            if tensor._origin is None:
                return
            tensor, through = tensor._origin.base, tensor._origin

    def _outdate_views(self, except_for: Views | None) -> None:
        pending = [views for views in self._views if views is not except_for]
        while pending:
            views = pending.pop()
            views.is_stale = True
            for member in views.members:
                member._written_through = None
                pending.extend(member._views)

    def _refresh(self, views: Views) -> None:
        base = views.base.read()
        with self._emitter.building_with(self._home):
            for member, value in zip(views.members, _projection(views)(base), strict=True):
                member._value = value
        views.is_stale = False

    def _with_parts(self, views: Views) -> ir.Value:
        """Writes back what the views hold now. Viewing the positions tells where it goes."""
        project, e = _projection(views), self._emitter
        shape, flat = e.op("Shape", self._value), e.op("Reshape", self._value, [-1])
        positions = e.op("Range", e.index(0), e.op("Size", flat), e.index(1))
        places = project(e.op("Reshape", positions, shape))
        for member, place in zip(views.members, places, strict=True):
            indices, updates = (e.op("Reshape", v, [-1]) for v in (place, member.read()))
            flat = e.op("ScatterElements", flat, indices, updates)
        result = e.op("Reshape", flat, shape)
        e.facts.assume(result, Fact(e.dtype(flat), e.facts[self._value].shape))
        return result


def _projection(views: Views) -> Callable[[ir.Value], list[ir.Value]]:
    if views.project is None:
        raise ConversionError(
            "this reads a tensor that may or may not share memory with one that was changed in "
            f"place. {_WAY_OUT}"
        )
    return views.project
