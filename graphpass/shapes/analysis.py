"""Facts about a model's values are derived on demand from its inputs and constants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphpass.graph.constants import constant_tensor
from graphpass.graph.scope import REGION_DOMAIN
from graphpass.graph.state import Key
from graphpass.graph.walk import defined_values, dependencies, nested_graphs, subgraphs
from graphpass.ops.standard import standard_op
from graphpass.shapes import (
    compute_rules,
    contrib_rules,
    control_rules,
    dims,
    layout_rules,
    pointwise_rules,
)
from graphpass.shapes.dims import Dim
from graphpass.shapes.fact import (
    MAX_CONTENTS,
    TRACKED_DTYPES,
    UNKNOWN,
    Fact,
    ShapeRule,
    Site,
    UndecidedError,
    tensor_fact,
)
from graphpass.shapes.fallback import infer_with_onnx

_RULES = {**pointwise_rules.RULES, **layout_rules.RULES, **compute_rules.RULES}

TRUSTS_DIM_NAMES: Key[bool] = Key("trusts_dim_names")
"""True of a model whose user vouches that input dims of one name are equal."""
GRADIENT_OF: Key[int] = Key("gradient_of")
"""An input that seeds a gradient holds the position of the output whose shape it has."""


class Facts:
    """`facts[value]` is what holds of the value in every run that succeeds.

    A fact outlives edits to the graph, because passes replace values and never redefine them.
    With `assumed` facts of some values, it holds only in the runs in which those do.
    """

    def __init__(self, model: ir.Model, assumed: Mapping[ir.Value, Fact] | None = None) -> None:
        self._model, self._assumed = model, assumed or {}
        self._known: dict[ir.Value, Fact] = {}
        self._calling: set[ir.Function] = set()
        self._bodies: control_rules.Bodies | None = None
        self.refresh()

    def refresh(self) -> None:
        """Derive everything again, which may give more after the graph was simplified."""
        named: dict[str, Dim] | None = {} if TRUSTS_DIM_NAMES.get(self._model) else None
        inputs = (value for value in self._model.graph.inputs if not GRADIENT_OF.is_set(value))
        self._known = {value: _declared(value, named) for value in inputs}
        self._known.update(self._assumed)
        for node in self._model.graph:
            self.derive(node)

    def __getitem__(self, value: ir.Value) -> Fact:
        if value not in self._known:
            self._derive_upstream(value)
        return self._known[value]

    def assume(self, value: ir.Value, fact: Fact) -> None:
        """Record what the creator of a value knows of it."""
        self._known[value] = fact

    def inside(
        self, function: ir.Function, arguments: Sequence[ir.Value | None]
    ) -> dict[ir.Value, Fact]:
        """Return the facts of the values in a function's body, in a call with these arguments."""
        is_shared = function.domain != REGION_DOMAIN
        if is_shared:
            self._infer_body(function.graph, [UNKNOWN if v is None else self[v] for v in arguments])
        graphs = nested_graphs(function.graph)
        found = {value: self[value] for graph in graphs for value in defined_values(graph)}
        if is_shared:
            self._forget(function.graph)
        return found

    def _derive_upstream(self, wanted: ir.Value) -> None:
        pending = [wanted]
        while pending:
            value = pending[-1]
            producer = value.producer()
            if value in self._known:
                pending.pop()
            elif producer is None and GRADIENT_OF.is_set(value):
                output = self[self._model.graph.outputs[GRADIENT_OF.require(value)]]
                self._known[value] = Fact(output.dtype, output.shape)
            elif producer is None:
                tensor = constant_tensor(value)
                self._known[value] = UNKNOWN if tensor is None else tensor_fact(tensor)
            elif missing := [v for v in dependencies(producer) if v not in self._known]:
                pending.extend(missing)
            else:
                self.derive(producer)

    def derive(self, node: ir.Node) -> None:
        """Derive the facts of a node's results, again if its operands have changed."""
        inputs = [UNKNOWN if value is None else self[value] for value in node.inputs]
        results = self._apply_rule(Site(node, inputs, self._model.opset_imports.get("", 0)))
        for index, value in enumerate(node.outputs):
            fact = _tidy(results[index]) if index < len(results) else UNKNOWN
            if fact.dtype is None and node.domain != "" and isinstance(value.type, ir.TensorType):
                # onnxruntime checks declared types when it loads a model, but not shapes.
                fact = Fact(value.type.dtype, fact.shape)
            self._known[value] = self._assumed.get(value, fact)

    def _apply_rule(self, site: Site) -> Sequence[Fact]:
        node = site.node
        op_type = standard_op(node)
        if op_type is None:
            return (
                self._call(site)
                if node.op_identifier() in self._model.functions
                else _contrib(site)
            )
        if op_type == "Constant" and (tensor := constant_tensor(node.outputs[0])) is not None:
            return [tensor_fact(tensor)]
        if op_type in control_rules.RULES:
            return self._control_flow(site)
        if subgraphs(node):
            return []
        results = _by_rule(_RULES.get(op_type), site)
        if len(results) < len(node.outputs):
            results += infer_with_onnx(site)[len(results) :]
        return results

    def _control_flow(self, site: Site) -> Sequence[Fact]:
        outer = self._bodies
        self._bodies = outer or control_rules.Bodies(self._infer_body)
        try:
            return control_rules.RULES[site.node.op_type](site, self._bodies)
        except UndecidedError:
            for body in subgraphs(site.node):
                self._forget(body)
            return []
        finally:
            self._bodies = outer

    def _call(self, site: Site) -> Sequence[Fact]:
        function = self._model.functions.get(site.node.op_identifier())
        if function is None or function in self._calling or site.node.domain == "":
            return []
        self._calling.add(function)
        results = self._infer_body(function.graph, site.inputs)
        self._calling.remove(function)
        if function.domain != REGION_DOMAIN:
            self._forget(function.graph)  # other calls have other facts
        return results

    def _infer_body(self, body: ir.Graph, inputs: Sequence[Fact]) -> list[Fact]:
        self._forget(body)
        self._known.update(zip(body.inputs, inputs, strict=False))
        for node in body:
            self.derive(node)
        return [self[value] for value in body.outputs]

    def _forget(self, body: ir.Graph) -> None:
        for graph in nested_graphs(body):
            for value in defined_values(graph):
                self._known.pop(value, None)


def _by_rule(rule: ShapeRule | None, site: Site) -> list[Fact]:
    try:
        results = [] if rule is None else rule(site)
    except UndecidedError:
        return []
    return [results] if isinstance(results, Fact) else list(results)


def _contrib(site: Site) -> list[Fact]:
    rule = contrib_rules.RULES.get(site.node.domain, {}).get(site.node.op_type)
    if rule is None or any(each.is_ref() for each in site.node.attributes.values()):
        return []
    return _by_rule(rule, site) or contrib_rules.type_alone(site)


def _declared(value: ir.Value, named: dict[str, Dim] | None) -> Fact:
    """onnxruntime enforces an input's type, rank and numeric dims, but not its dim names."""
    if not isinstance(value.type, ir.TensorType):
        return UNKNOWN
    if value.shape is None:
        return Fact(value.type.dtype)

    def size(dim: int | ir.SymbolicDim) -> Dim:
        if isinstance(dim, int):
            return dim if dim >= 0 else dims.symbol()
        symbol = dims.symbol(dim.value)
        return named.setdefault(dim.value, symbol) if named is not None and dim.value else symbol

    return Fact(value.type.dtype, tuple(map(size, value.shape)))


def _tidy(fact: Fact) -> Fact:
    """Drop what a rule carried along but no longer applies, or has grown too large to track."""
    shape, contents = fact.shape, fact.contents
    if shape is not None:
        shape = tuple(
            dims.symbol() if dims.is_unwieldy(dim) or (isinstance(dim, int) and dim < 0) else dim
            for dim in shape
        )
    if contents is not None and (
        fact.dtype not in TRACKED_DTYPES
        or shape not in ((len(contents),), *([()] if len(contents) == 1 else []))
        or len(contents) > MAX_CONTENTS
    ):
        contents = None
    return Fact(fact.dtype, shape, contents)
