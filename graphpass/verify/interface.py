"""Comparing the inputs and outputs that two models declare."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from graphpass.verify.feeds import describe, required_inputs


def interface_differences(reference: ir.Model, candidate: ir.Model) -> list[str]:
    ours, theirs = reference.graph, candidate.graph
    # A default that became a constant, or the reverse, changes nothing for a caller who omits it.
    required = {value.name for model in (reference, candidate) for value in required_inputs(model)}
    inputs = ([v for v in graph.inputs if v.name in required] for graph in (ours, theirs))
    return [*_differences("input", *inputs), *_differences("output", ours.outputs, theirs.outputs)]


def _differences(
    kind: str, reference: Sequence[ir.Value], candidate: Sequence[ir.Value]
) -> Iterator[str]:
    ours, theirs = ({value.name: value for value in values} for values in (reference, candidate))
    for name, value in ours.items():
        if name not in theirs:
            yield f"the {kind} {name!r} is missing"
        elif not _is_compatible(value, theirs[name], kind):
            yield f"the {kind} {name!r} is {describe(theirs[name])}, not {describe(value)}"
    yield from (f"the {kind} {name!r} is new" for name in theirs if name not in ours)
    if ours.keys() == theirs.keys() and list(ours) != list(theirs):
        yield f"the {kind}s are in another order"


def _is_compatible(ours: ir.Value, theirs: ir.Value, kind: str) -> bool:
    if None not in (ours.type, theirs.type) and ours.type != theirs.type:
        return False
    if ours.shape is None or theirs.shape is None:
        return kind == "output" or theirs.shape is None
    if len(ours.shape) != len(theirs.shape):
        return False
    sizes = [
        [dim if isinstance(dim, int) and dim >= 0 else None for dim in shape]
        for shape in (ours.shape, theirs.shape)
    ]
    # An input may accept more than before, and an output may be declared more or less precisely.
    return all(
        a == b or b is None or (a is None and kind == "output") for a, b in zip(*sizes, strict=True)
    )
