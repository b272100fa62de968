"""Editing a node with very many inputs, with and without onnx-ir's private names."""

import onnx_ir as ir
import pytest
from helpers import parse

from graphpass.graph import edit
from graphpass.graph.names import Names
from graphpass.graph.scope import scopes


@pytest.mark.parametrize("is_released", [True, False])
def test_redirecting_the_inputs_of_a_wide_node(is_released, monkeypatch):
    if not is_released:
        monkeypatch.setattr(edit, "_PRIVATE_NAMES", [(ir.Node, "_gone_in_a_later_release")])
    public_calls, public = [], ir.Node.replace_input_with
    monkeypatch.setattr(ir.Node, "replace_input_with", lambda *a: public_calls.append(public(*a)))
    parts = ", ".join(["a", *["x"] * 1100])
    model = ir.serde.deserialize_model(
        parse(f"g (float[1] x) => (y) {{ a = Identity (x) y = Concat <axis = 0> ({parts}) }}")
    )
    (x,), (identity, concat) = model.graph.inputs, model.graph
    edit.replace_value(next(scopes(model, Names(model))), identity.outputs[0], x)
    assert set(concat.inputs) == {x} and not identity.outputs[0].uses()
    assert (concat, 0) in x.uses()
    assert bool(public_calls) != is_released
