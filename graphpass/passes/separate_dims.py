"""This pass keeps onnxruntime from taking two dims for equal because they share a name.

onnxruntime infers shapes from the names of the inputs' dims. It lets a value reuse the buffer of
one with the same inferred shape, and some of its fusions trust those names too. But it does not
check that the inputs agree, and the order in which it runs the nodes decides what then fails.

A name in value_info wins over an inferred one, and the values after it inherit that name. So each
dim gets a name of its own where it leaves its input, which costs nothing when the model runs.

Values inside a function have no value_info, nor do those that onnxruntime's optimizer makes. Where
these could be confused, the input goes through a Reshape, which copies nothing and has the names.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.edit import take_name
from graphpass.graph.scope import Scope
from graphpass.graph.walk import defined_values, nested_graphs, operands, subgraphs, users
from graphpass.ops import versions
from graphpass.ops.contrib import CONTRIB_DOMAIN
from graphpass.ops.float16 import CARRIED
from graphpass.ops.standard import standard_op
from graphpass.passes.base import Context, Pass
from graphpass.shapes import dims
from graphpass.shapes.agreements import agreements
from graphpass.shapes.analysis import Facts
from graphpass.shapes.annotate import declared_names
from graphpass.shapes.dims import Dim
from graphpass.shapes.fact import Fact, Site

_INDICES = frozenset({ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64})
"""onnxruntime's optimizer makes no new values of these types from an input."""
_PLAIN = frozenset({"Gemm", "MatMul"})
"""Nor does it make any from an operand of these ops."""
_REORDERED = frozenset({"AveragePool", "Conv", "MaxPool", "QLinearConv", "QuantizeLinear"})
"""The optimizer may give these ops a copy of their operand, in another layout."""


@dataclass(frozen=True)
class SeparateDims(Pass):
    """Give the dims that share a name, but may differ, names of their own inside the model.

    Before:  a = Relu(p); b = Relu(q), where p and q are float[n,16]
    After:   the same, and value_info says that b is float[n_2,16]
    """

    def run(self, context: Context) -> None:
        declared = [n for value in context.model.graph.inputs for n in declared_names(value) if n]
        if len(set(declared)) < len(declared):
            context.facts.refresh()
            separation = _Separation(context)
            context.count("inputs shielded", separation.shield())
            context.count("values renamed", separation.rename())


class _Separation:
    def __init__(self, context: Context) -> None:
        self._context, self._facts, self._main = context, context.facts, context.model.graph
        self._graphs = list(nested_graphs(self._main))
        self._declared: dict[Dim, str] = {
            dim: name
            for value in self._main.inputs
            for dim, name in zip(self._shape(value), declared_names(value), strict=False)
            if name and not isinstance(dim, int)
        }
        self._bodies = {
            node: function
            for node in itertools.chain(*self._graphs)
            if (function := context.model.functions.get(node.op_identifier())) is not None
        }
        self._inside = {
            call: self._facts.inside(function, call.inputs)
            for call, function in self._bodies.items()
        }
        self._tied: dict[Dim, Dim] = {}
        self._find_ties()
        first: dict[str, Dim] = {}
        for dim, name in self._declared.items():
            first.setdefault(name, self._leader(dim))
        self._labels = {dim: name for name, dim in first.items()}
        self._later = {d for d, name in self._declared.items() if self._leader(d) != first[name]}
        """These dims may differ from the first one of their name, which alone keeps it."""
        self._shared = {self._declared[dim] for dim in self._later}
        values = (value for graph in self._graphs for value in defined_values(graph))
        self._taken = {name for value in values for name in declared_names(value)}

    def _shape(self, value: ir.Value) -> dims.Shape:
        return self._facts[value].shape or ()

    def _find_ties(self) -> None:
        """Join the dims of one name that a node needs to be equal."""
        opset = self._context.model.opset_imports.get("", 0)
        for node, facts in self._certain_nodes():
            for first, second, broadcasts in agreements(Site.of(node, facts.__getitem__, opset)):
                name = self._declared.get(first)
                is_tie = name and not broadcasts and name == self._declared.get(second)
                if is_tie and (a := self._leader(first)) != (b := self._leader(second)):
                    self._tied[b] = a

    def _certain_nodes(self) -> Iterator[tuple[ir.Node, Facts | Mapping[ir.Value, Fact]]]:
        """Yield the nodes that run in any case, which those of a branch do not."""
        for node in self._main:
            yield node, self._facts
            yield from ((inner, self._inside[node]) for inner in self._bodies.get(node, ()))

    def _leader(self, dim: Dim) -> Dim:
        while dim in self._tied:
            dim = self._tied[dim]
        return dim

    def _identity(self, dim: Dim) -> Dim:
        """Return one dim for all that are equal by the ties."""
        leaders = {self._leader(member) for member in dims.broadcast_members(dim)}
        if len(leaders) == 1:
            return leaders.pop()
        return dims.derived("broadcast", *leaders, unordered=True)

    def _inferred(self, dim: Dim) -> int | str | None:
        """Return what onnxruntime may infer for a dim, from the inputs' own names."""
        if isinstance(dim, int):
            return dim
        names = {self._declared.get(member) for member in dims.broadcast_members(dim)}
        return names.pop() if len(names) == 1 else None

    def _is_borrowed(self, value: ir.Value) -> bool:
        """Tell whether the value declares a shared name that it may have no right to."""
        pairs = itertools.zip_longest(declared_names(value), self._shape(value))
        return any(
            name in self._shared and (dim is None or self._labels.get(self._identity(dim)) != name)
            for name, dim in pairs
        )

    def _sources(self) -> list[ir.Value]:
        """Return the values through which such names get in. Their own have to stay."""
        interface = dict.fromkeys([*self._main.inputs, *self._main.outputs])
        return [value for value in interface if self._readers(value) and self._is_borrowed(value)]

    def _readers(self, value: ir.Value) -> list[ir.Node]:
        """A call counts too, if its body goes on to read this result."""
        call, index = value.producer(), value.index() or 0
        if call in self._bodies and call is not None and users(self._bodies[call].outputs[index]):
            return [call, *users(value)]
        return users(value)

    def shield(self) -> int:
        """Shield each source whose names would reach a buffer that has another size elsewhere."""
        sources = self._sources()
        values = (value for graph in self._graphs for value in defined_values(graph))
        buffers = {self._facts[value] for value in values if _takes_buffer(value)}
        buffers.update(fact for call in self._inside for fact in self._inner_buffers(call))
        hidden = {source: self._hidden_buffers(source, sources, buffers) for source in sources}
        named = [fact for fact in buffers if self._inherits(fact, ())]
        sizes: dict[Hashable, set[dims.Shape]] = defaultdict(set)
        for fact in itertools.chain(named, *hidden.values()):
            if (key := self._buffer_key(fact)) is not None:
                sizes[key].add(tuple(map(self._identity, fact.shape or ())))
        return sum(
            self._shield(source)
            for source, facts in hidden.items()
            if any(len(sizes.get(self._buffer_key(fact), ())) > 1 for fact in facts)
            or any(self._passes_names_on(user) or self._may_fuse(user) for user in users(source))
        )

    def _inner_buffers(self, node: ir.Node) -> list[Fact]:
        inside = self._inside.get(node, {})
        return [fact for value, fact in inside.items() if value.producer() is not None]

    def _hidden_buffers(
        self, source: ir.Value, sources: Collection[ir.Value], buffers: Iterable[Fact]
    ) -> list[Fact]:
        """Return the facts of the values that may get the source's names, and no value_info."""
        found: list[Fact] = []
        is_rewritten = self._facts[source].dtype not in _INDICES and any(
            user.op_type not in _PLAIN or CARRIED.is_set(user) for user in users(source)
        )
        for reader in self._readers(source):
            beside = [value for value in (*operands(reader), *reader.outputs) if value in sources]
            facts = self._inner_buffers(reader)
            facts += [self._facts[value] for value in reader.outputs if is_rewritten]
            found += (fact for fact in facts if self._inherits(fact, beside))
        if is_rewritten:
            own = self._later.intersection(self._shape(source))
            found += (fact for fact in buffers if own.intersection(fact.shape or ()))
        return found

    def _inherits(self, fact: Fact, sources: Iterable[ir.Value]) -> bool:
        """Tell whether all of a shape's shared names can come from first dims and these sources."""

        def members(dim: Dim) -> set[Dim]:
            return dims.broadcast_members(self._identity(dim))

        given = [members(dim) for source in sources for dim in self._shape(source)]
        for dim in fact.shape or ():
            if self._inferred(dim) in self._shared:
                covered = (each for each in given if each <= members(dim))
                if (members(dim) & self._later).difference(*covered):
                    return False
        return True

    def _buffer_key(self, fact: Fact) -> Hashable:
        """Return what onnxruntime compares to reuse a buffer, or None if it cannot."""
        inferred = tuple(map(self._inferred, fact.shape or ()))
        if fact.dtype in (None, ir.DataType.STRING) or None in inferred:
            return None
        assert fact.dtype is not None
        is_half = fact.dtype == ir.DataType.FLOAT16  # It is mostly carried in float32.
        return 32 if is_half else fact.dtype.bitwidth, inferred

    def _passes_names_on(self, node: ir.Node) -> bool:
        """Tell whether a reader of a source hands its names to a value that cannot be renamed."""
        if subgraphs(node):
            return True
        for value in filter(users, node.outputs):
            if value.shape is None:
                if self._facts[value].dtype is not None and node.domain in ("", CONTRIB_DOMAIN):
                    return True
            elif value in self._main.outputs and any(
                isinstance(dim, ir.SymbolicDim) and not dim.value for dim in value.shape
            ):
                return True
        return False

    def _may_fuse(self, node: ir.Node) -> bool:
        """onnxruntime makes a Gemm of a MatMul and an Add, if their operands' rows share a name."""
        if standard_op(node) != "MatMul" or len(self._shape(node.outputs[0])) != 2:
            return False
        terms: list[Fact] = []
        for reader, index in node.outputs[0].uses():
            if reader.op_type == "Add":
                terms += (self._facts[value] for value in operands(reader))
            elif reader in self._bodies:
                inner = users(self._bodies[reader].inputs[index])
                added = (value for add in inner if add.op_type == "Add" for value in operands(add))
                terms += (self._inside[reader][value] for value in added)
        rows = {self._identity(term.shape[0]) for term in terms if term.shape and term.rank == 2}
        return sum(self._inferred(dim) in self._shared for dim in rows) > 1

    def _shield(self, source: ir.Value) -> bool:
        context, fact = self._context, self._facts[source]
        scope = Scope(self._main, context.model.opset_imports, False, context.names)
        if scope.opset < versions.RESHAPE_BY_INPUT or fact.shape is None or fact.dtype is None:
            return False
        producer, uses = source.producer(), list(source.uses())
        nodes = list(self._main)
        later = nodes[0 if producer is None else nodes.index(producer) + 1 :]
        view = Builder(scope, next(iter(later), None)).reshape(source, [0] * len(fact.shape))
        view.type, view.shape = source.type, source.shape
        self._facts.assume(view, fact)
        if producer in self._readers(source):
            # The declared names have to come after the call, so the view becomes the output.
            take_name(scope, source, view)
            view.doc_string = source.doc_string
            view.metadata_props.update(source.metadata_props)
            for index, output in enumerate(self._main.outputs):
                self._main.outputs[index] = view if output is source else output
        else:
            for user, index in uses:
                user.replace_input_with(index, view)
        return True

    def rename(self) -> int:
        """Name no more than it takes, as names make onnxruntime reuse and fuse more."""
        exits = {user for source in self._sources() for user in users(source)}
        interface = {*self._main.inputs, *self._main.outputs}
        inner = (v for graph in self._graphs for v in defined_values(graph) if v not in interface)
        return sum(
            self._rename(value, value.producer() in exits)
            for value in inner
            if value.producer() in exits or self._is_borrowed(value)
        )

    def _rename(self, value: ir.Value, is_exit: bool) -> bool:
        """No rank or size is added, as one may shape the results of a Loop that never iterates."""
        if (before := value.shape) is None:
            return False
        shape = self._shape(value)
        if len(shape) != len(before):
            shape = dims.symbols(len(before))

        def written(old: int | ir.SymbolicDim, dim: Dim) -> int | str | ir.SymbolicDim:
            if isinstance(old, int):
                return old
            may_inherit = is_exit and self._inferred(dim) in (None, *self._shared)
            return self._label(dim) if may_inherit or old.value in self._shared else old

        value.shape = ir.Shape(map(written, before, shape))
        return value.shape != before

    def _label(self, dim: Dim) -> str:
        identity = self._identity(dim)
        if identity not in self._labels:
            stem = self._inferred(dim) or "dim"
            names = (f"{stem}_{number}" for number in itertools.count(2))
            self._labels[identity] = next(name for name in names if name not in self._taken)
            self._taken.add(self._labels[identity])
        return self._labels[identity]


def _takes_buffer(value: ir.Value) -> bool:
    """An input has none that can be reused, unless onnxruntime makes a copy of it."""
    if value.is_graph_input():
        return any(user.op_type in _REORDERED or CARRIED.is_set(user) for user in users(value))
    return value.producer() is not None and not value.is_graph_output()
