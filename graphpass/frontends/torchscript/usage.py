"""What the ops of a graph reveal about the shapes of inputs whose types do not say."""

from __future__ import annotations

from graphpass.frontends.torchscript import arithmetic, pointwise
from graphpass.frontends.torchscript.syntax import Block, Statement
from graphpass.frontends.torchscript.types import NUMBER_TYPES, tensor_type

PartialShape = tuple[int | None, ...]

_POINTWISE = {*arithmetic.TRANSLATIONS, *pointwise.TRANSLATIONS}
_RANKS: dict[str, dict[int, int]] = {
    **{name: {0: 3, 1: 3} for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
    **{f"conv{n}d": {0: n + 2, 1: n + 2, 2: 1} for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": {0: n + 2, 1: n + 2, 2: 1} for n in (1, 2, 3)},
    **{
        f"{kind}_pool{n}d": {0: n + 2} for kind in ("max", "avg", "adaptive_avg") for n in (1, 2, 3)
    },
    **{f"{kind}_cell": {0: 2, 1: 2, 2: 2, 3: 2, 4: 1, 5: 1} for kind in ("lstm", "gru")},
    "addmm": {1: 2, 2: 2},
    "batch_norm": dict.fromkeys(range(1, 5), 1),
    "bmm": {0: 3, 1: 3},
    "embedding": {0: 2},
    "layer_norm": {2: 1, 3: 1},
    "linear": {1: 2, 2: 1},
    "mm": {0: 2, 1: 2},
    "t": {0: 2},
}
"""For each op, this gives the usual rank of each argument."""


def shapes_from_usage(graph: Block) -> dict[str, PartialShape]:
    statements = list(graph.walk())
    definitions = [*graph.parameters, *(output for s in statements for output in s.outputs)]
    types = {definition.name: tensor_type(definition.type) for definition in definitions}
    shapes = {name: t.shape for name, t in types.items() if t and t.shape is not None}
    for statement in statements:
        shapes = _weight_shapes(statement, shapes) | shapes
    for _ in range(2):  # The second round carries out of a loop what its body showed.
        for statement in reversed(statements):
            for name, rank in _operand_ranks(statement, shapes).items():
                shapes.setdefault(name, (None,) * rank)
    return shapes


def index_inputs(graph: Block) -> set[str]:
    """Finds the values that are looked up in an embedding, and so are integers."""
    return {s.inputs[1] for s in graph.walk() if s.kind == "aten::embedding" and len(s.inputs) > 1}


def wrapped_numbers(graph: Block) -> set[str]:
    """Finds the constants that were Python numbers before tracing made tensors of them.

    A real tensor of rank 0 prints the same. It shows where a result takes on its type.
    """
    statements = list(graph.walk())
    found = {}
    for statement in statements:
        if statement.kind == "prim::Constant" and statement.outputs:
            declared = tensor_type(statement.outputs[0].type)
            if declared and declared.shape == () and declared.dtype in NUMBER_TYPES.values():
                found[statement.outputs[0].name] = declared.dtype
    for statement in statements:
        results = (tensor_type(output.type) for output in statement.outputs)
        dtypes = {result.dtype for result in results if result is not None}
        for name in statement.inputs:
            if name in found and found[name] in dtypes:
                del found[name]
    return set(found)


def _weight_shapes(
    statement: Statement, shapes: dict[str, PartialShape]
) -> dict[str, PartialShape]:
    """A traced graph has the sizes of its activations, from which most of its weights' follow."""
    op, inputs = statement.kind.partition("::")[2], statement.inputs
    result = shapes.get(statement.outputs[0].name) if statement.outputs else None
    source = shapes.get(inputs[0]) if inputs else None
    if not result or not source:
        return {}
    found: dict[int, PartialShape] = {}
    if op == "linear":
        found = {1: (result[-1], source[-1]), 2: result[-1:]}
    elif op == "layer_norm":
        found = dict.fromkeys((2, 3), result[-1:])
    elif op == "batch_norm":
        found = dict.fromkeys(range(1, 5), result[1:2])
    elif op in ("_convolution", "convolution"):
        found = {1: (None,) * len(result), 2: result[1:2]}
    return {inputs[index]: shape for index, shape in found.items() if index < len(inputs)}


def _operand_ranks(statement: Statement, shapes: dict[str, PartialShape]) -> dict[str, int]:
    op, inputs = statement.kind.partition("::")[2], statement.inputs
    ranks = {
        inputs[index]: rank for index, rank in _RANKS.get(op, {}).items() if index < len(inputs)
    }
    if op == "Loop":
        pairs = zip(inputs[2:], statement.blocks[0].parameters[1:], strict=False)
        return {name: len(shapes[inner.name]) for name, inner in pairs if inner.name in shapes}
    if op in ("ListConstruct", "TupleConstruct") and statement.outputs[0].name in shapes:
        return dict.fromkeys(inputs, len(shapes[statement.outputs[0].name]))
    known = [len(shapes[output.name]) for output in statement.outputs if output.name in shapes]
    if known and inputs:
        keeps_rank = op in ("__getitem__", "ListUnpack", "TupleUnpack", "batch_norm", "transpose")
        if keeps_rank or op in ("linear", "layer_norm") or op.removesuffix("_") in _POINTWISE:
            ranks.setdefault(inputs[0], known[0])
        elif op in ("unbind", "select"):
            ranks[inputs[0]] = known[0] + 1
    return ranks
