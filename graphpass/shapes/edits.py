"""The changes to a model's interface that a user may ask for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphpass.errors import InputError, suggestion
from graphpass.graph.edit import remove_dead_code, take_name
from graphpass.graph.names import Names
from graphpass.graph.scope import Scope
from graphpass.graph.walk import defined_values, is_used
from graphpass.shapes.analysis import TRUSTS_DIM_NAMES, Facts
from graphpass.shapes.annotate import annotate
from graphpass.shapes.pins import Pins, pin_sizes


@dataclass(frozen=True)
class Edits:
    pins: Pins = field(default_factory=Pins)
    starts: Sequence[str] = ()
    """The inner values that become inputs."""
    outputs: Sequence[str] = ()
    freezes_initializers: bool = False
    trusts_dim_names: bool = False

    def apply(self, model: ir.Model) -> bool:
        """Return whether the model's file can no longer serve as the reference for it."""
        model.meta[TRUSTS_DIM_NAMES] = self.trusts_dim_names
        frozen = [v for v in model.graph.inputs if self.freezes_initializers and v.is_initializer()]
        for value in frozen:
            model.graph.inputs.remove(value)
        was_resized = pin_sizes(model, self.pins)
        if is_cut := bool(self.starts or self.outputs):
            _cut(model, self.starts, self.outputs)
        return is_cut or was_resized or bool(frozen)


def _cut(model: ir.Model, starts: Sequence[str], outputs: Sequence[str]) -> None:
    graph = model.graph
    values = {value.name or "": value for value in defined_values(graph)}
    annotate(model, Facts(model))

    def named(name: str) -> ir.Value:
        if name not in values or not name:
            hint = suggestion(name, values, or_list=False) or "`graphpass dump` shows the names"
            raise InputError(f"the main graph has no value {name!r}. {hint}")
        if values[name].type is None:
            raise InputError(f"the graph cannot be cut at {name!r}, as its type is not known")
        return values[name]

    def listed(entries: Sequence[str]) -> list[ir.Value]:
        """An entry may be several names with commas between them, unless it is one itself."""
        names = (n for entry in entries for n in ([entry] if entry in values else entry.split(",")))
        return [named(name) for name in dict.fromkeys(names)]

    if outputs:
        kept = listed(outputs)
        graph.outputs.clear()
        graph.outputs.extend(kept)
    scope = Scope(graph, model.opset_imports, False, Names(model))
    added = set()
    for old in listed(starts):
        if not old.is_graph_input():
            new = ir.Value(type=old.type, shape=old.shape)
            take_name(scope, old, new)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            graph.inputs.append(new)
            added.add(new)
    remove_dead_code(graph, lambda node: True)
    for value in [value for value in graph.inputs if not is_used(value)]:
        if value in added:
            raise InputError(f"no output depends on {value.name!r}")
        graph.inputs.remove(value)
        graph.initializers.pop(value.name or "", None)
