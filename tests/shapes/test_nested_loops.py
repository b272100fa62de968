"""The work on nested loops does not double with each level."""

import onnx_ir as ir
from helpers import parse

from graphpass.shapes import analysis

DEPTH = 12


def test_the_innermost_body_is_visited_once_for_each_level(monkeypatch):
    body = "o0 = Concat <axis = 0> (s0, s0)"
    for n in range(DEPTH):
        body = f"""o{n + 1} = Loop (k, "", s{n + 1}) <body =
            b{n} (int64 i{n}, bool c{n}, float[] s{n}) => (bool c{n}, float[] o{n}) {{ {body} }}>"""
    model = ir.serde.deserialize_model(
        parse(f"g (int64 k, float[2,16] s{DEPTH}) => (o{DEPTH}) {{ {body} }}")
    )
    visits, rule = [], analysis._RULES["Concat"]
    monkeypatch.setitem(analysis._RULES, "Concat", lambda site: visits.append(site) or rule(site))
    rows, columns = analysis.Facts(model)[model.graph.outputs[0]].shape
    assert not isinstance(rows, int) and columns == 16
    assert len(visits) <= DEPTH + 1
