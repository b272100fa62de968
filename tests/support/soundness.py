"""Holding the facts of shape analysis against real runs, and against a new derivation."""

import copy

import numpy as np
import onnx
import onnx_ir as ir
from helpers import open_session

from graphpass.formats.load import model_from_proto
from graphpass.runtime.evaluate import EXCHANGEABLE_DTYPES
from graphpass.shapes import dims
from graphpass.shapes.analysis import Facts


def assert_facts_hold(proto, feeds):
    """Types, ranks, sizes and contents are as claimed, and equal dims have equal sizes."""
    model = model_from_proto(copy.deepcopy(proto), None, "model")
    facts = Facts(model)
    values = [v for node in model.graph for v in node.outputs if v.name]
    claims = {v.name: facts[v] for v in values if facts[v].dtype in EXCHANGEABLE_DTYPES}
    probed = copy.deepcopy(proto)
    declared = {value.name for value in probed.graph.output}
    probed.graph.output.extend(onnx.ValueInfoProto(name=n) for n in claims if n not in declared)
    session = open_session(probed)
    for feed in feeds:
        results = dict(zip(claims, session.run(list(claims), feed), strict=False))
        results |= {name: data for name, data in feed.items() if isinstance(data, np.ndarray)}
        sizes = {}
        for name, fact in (claims | {v.name: facts[v] for v in model.graph.inputs}).items():
            if name not in results or fact.dtype in (None, ir.DataType.STRING):
                continue
            data = results[name]
            assert data.dtype == fact.dtype.numpy(), name
            assert fact.rank in (None, data.ndim), name
            pairs = [*zip(fact.shape or (), data.shape, strict=False)]
            pairs += zip(fact.contents or (), data.flat, strict=False)
            for claimed, size in pairs:
                if claimed is not None:
                    expected = (
                        claimed if isinstance(claimed, int) else sizes.setdefault(claimed, size)
                    )
                    assert size == expected, (name, fact)


def assert_facts_rederive(model, carried):
    """The facts that passes have carried along agree with those that the graph now gives."""
    inputs = {value: carried[value] for value in model.graph.inputs}
    fresh = Facts(model)
    fresh._known = dict(inputs)  # Both then call the inputs' dims by the same symbols.
    for node in model.graph:
        fresh.derive(node)
    shared = {a for fact in inputs.values() for dim in fact.shape or () for a in dims.atoms(dim)}
    for value in carried._known.keys() & fresh._known.keys():
        old, new = carried[value], fresh[value]
        pairs = [*zip(old.shape or (), new.shape or (), strict=False)]
        pairs += zip(old.contents or (), new.contents or (), strict=False)
        # Each derivation has its own symbols for the sizes that it cannot tell.
        told = [p for p in pairs if None not in p and all(dims.atoms(d) <= shared for d in p)]
        for a, b in [(old.dtype, new.dtype), (old.rank, new.rank), *told]:
            assert a is None or b is None or a == b, (value.name, old, new)
