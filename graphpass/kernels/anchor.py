"""The op that a kernel is built around, such as a matmul, a convolution or an attention.

An anchor is written by hand. The pointwise ops of its group are generated, and run inside it.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, ClassVar

import onnx_ir as ir

from graphpass.graph.state import Key
from graphpass.kernels.types import UnsupportedError
from graphpass.shapes.fact import Fact

if TYPE_CHECKING:
    from graphpass.kernels.loop import Kernel

NO_PARAMETER = {"is_parameter": False}
"""The metadata of a field that the hand-written half is not told."""


@dataclass(frozen=True, kw_only=True)
class Anchor(abc.ABC):
    """Each family has a subclass. All of its fields go into the kernel's name."""

    family: ClassVar[str]
    takes_epilogue: ClassVar[bool] = True
    """Whether `fuse` puts it in a group with the ops after it. If not, it is a whole group."""

    needs: tuple[str, ...] = field(default=(), metadata=NO_PARAMETER)
    """On a processor that has none of these features, the function's body runs."""

    @property
    @abc.abstractmethod
    def variant(self) -> str:
        """The algorithm that it asks for. Sizes can still rule that out when the kernel runs."""

    def parameters(self) -> dict[str, object]:
        """Return what the hand-written half is told, in forms that the back end can print."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.metadata != NO_PARAMETER}

    def by_slot(self, operands: tuple[int, ...]) -> tuple[int, ...]:
        """Put the kernel's operands in the order in which the hand-written half knows them."""
        return operands

    def constants(self) -> dict[str, int]:
        """Return the constants of the hand-written half that it relies on, with their values."""
        return {}

    def inner_kernels(self) -> list[Kernel]:
        """Return the kernels among its parameters, whose generated halves it calls."""
        return []

    def with_inner_kernels(self, change: Callable[[Kernel], Kernel]) -> Anchor:
        return self

    def with_epilogue(self, kernel: Kernel) -> Anchor:
        """Return the anchor as it goes into this kernel. It may do some epilogues by itself."""
        return self

    def lower(self, body: ir.Graph, facts: Mapping[ir.Value, Fact]) -> Kernel:
        """Take the kernel from the function of an anchor that is a whole group."""
        raise UnsupportedError(f"a {self.family} that `fuse` has not put in a group")

    def __str__(self) -> str:
        shown = (f.name for f in fields(self) if f.repr and (f.name != "needs" or self.needs))
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in shown)
        return f"{self.family}/{self.variant} ({settings})"


ANCHOR: Key[Anchor] = Key("anchor")
"""The anchor that a function's body computes."""


def anchor_of(model: ir.Model, call: ir.Node) -> Anchor | None:
    function = model.functions.get(call.op_identifier())
    return None if function is None else ANCHOR.get(function)


def takes_epilogue(model: ir.Model, call: ir.Node) -> bool:
    anchor = anchor_of(model, call)
    return anchor is not None and anchor.takes_epilogue
