"""The typed state that passes share, and how `dump` shows it."""

import onnx_ir as ir

from graphpass.formats.text.parse import parse_text
from graphpass.formats.text.printer import View, print_model
from graphpass.graph.state import Key, copy_state

TEXT = """
<ir_version: 10, opset_import: ["": 20, "local": 1]>
g (float[2] x) => (float[2] y) { y = local.f (x) }
<domain: "local", opset_import: ["": 20]>
f (a) => (b) { b = Relu (a) }
"""
COUNT, FLAG, NOTE, TWIN = Key("count"), Key("flag"), Key("note"), Key("twin")


def load():
    model = ir.from_proto(parse_text(TEXT, "test"))
    return model, model.graph[0], model.functions["local", "f", ""]


def test_set_get_pop_and_copy():
    _, node, function = load()
    assert COUNT.get(node) is None and COUNT.pop(node) is None
    COUNT.set(node, 0)
    FLAG.set(node, True)
    copy_state(node, function)
    assert COUNT.require(function) == 0 and FLAG.require(function)
    assert COUNT.pop(node) == 0 and not COUNT.is_set(node)


def test_state_is_printed_as_comments_that_parse():
    model, node, function = load()
    before = parse_text(print_model(model, View({}, {})), "before")
    COUNT.set(model, 1)
    COUNT.set(model.graph.inputs[0], 0)
    FLAG.set(node, True)
    FLAG.set(function, False)
    TWIN.set(node.outputs[0], function)
    NOTE.set(function, "two\nlines \\u{a} }")
    Key("hidden", show=None).set(model, 2)

    text = print_model(model, View({}, {}))
    lines = [line.strip() for line in text.splitlines()]
    assert "# count = 1" in lines and "# x: count = 0" in lines
    assert "y = local.f (x)  # flag  # y: twin = f" in lines
    assert lines[lines.index("f (a) => (b)") + 1].startswith("# note = two\\nlines")
    assert "hidden" not in text and "# flag" not in lines
    assert parse_text(text, "after") == before
    assert "#" not in print_model(model)
