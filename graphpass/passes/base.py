"""What a pass is, and what it works on."""

from __future__ import annotations

import abc
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

import onnx_ir as ir

from graphpass.graph.edit import remove_dead_code
from graphpass.graph.layers import layer_of
from graphpass.graph.names import Names, node_label
from graphpass.graph.scope import GROUP_DOMAIN, Scope, scopes
from graphpass.kernels.loop import Kernel
from graphpass.ops.standard import standard_op
from graphpass.passes.carried import mark_carried
from graphpass.passes.target import Target
from graphpass.shapes.analysis import Facts

_T = TypeVar("_T")


@dataclass(frozen=True)
class Remark:
    node: str
    op_type: str
    reason: str
    layer: str = ""


class Context:
    """A model on its way through a pipeline."""

    def __init__(self, model: ir.Model, target: Target) -> None:
        self.target = target
        self.kernels: dict[str, Kernel] = {}
        """Each kernel is stored under the name of the function that it stands in for."""
        self.counts: Counter[str] = Counter()
        """What the running pass has changed. A pass that counts nothing has changed nothing."""
        self.remarks: list[Remark] = []
        self.findings: list[str] = []
        """What the running pass has for the summary: the work it dropped, or a flag that would."""
        self.start_over(model)

    def start_over(self, model: ir.Model) -> None:
        """Forget all facts and names, after a custom pass or to go on with another model."""
        self.model, self.facts, self.names = model, Facts(model), Names(model)
        self.mark_carried()

    def mark_carried(self) -> None:
        """Keep rewrites away from the float16 that the CPU provider carries in float32."""
        if self.target.backend.provider == "cpu":
            for scope in self.scopes():
                mark_carried(scope, self.facts)

    def remark(self, node: ir.Node, reason: str) -> None:
        """Note why the running pass left a node alone."""
        self.remarks.append(Remark(node_label(node), node.op_type, reason, layer_of(node)))

    def count(self, change: str, times: int = 1) -> None:
        if times:
            self.counts[change] += times

    def scopes(self) -> Iterator[Scope]:
        return scopes(self.model, self.names)

    def drop_unread_constants(self) -> None:
        """Remove them, because onnxruntime warns about each one when it loads a model."""
        for scope in self.scopes():
            remove_dead_code(scope.graph, lambda node: standard_op(node) == "Constant")

    def groups(self) -> dict[ir.Function, list[tuple[Scope, ir.Node]]]:
        """Return the function of each fusion group, with its calls."""
        found: dict[ir.Function, list[tuple[Scope, ir.Node]]] = {}
        for scope in self.scopes():
            for node in scope.graph:
                function = self.model.functions.get(node.op_identifier())
                if function is not None and node.domain == GROUP_DOMAIN:
                    found.setdefault(function, []).append((scope, node))
        return found


def option(default: _T, description: str) -> _T:
    return field(default=default, metadata={"help": description})


class Pass(abc.ABC):
    """A frozen dataclass whose fields are its options, and whose docstring describes it.

    A pass finds every graph valid and sorted, and leaves it so.
    """

    @abc.abstractmethod
    def run(self, context: Context) -> None: ...

    def alternatives(self) -> Sequence[Self | None]:
        """List what `--tune` should time in this pass's place. None leaves the pass out."""
        return ()


class FixedPoint(abc.ABC):
    """Passes that the pass manager runs in rounds, until a round changes nothing.

    It is a dataclass with options and a description, as a pass is.
    """

    @abc.abstractmethod
    def members(self) -> Sequence[Pass]: ...
