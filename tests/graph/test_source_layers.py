"""Nodes keep the layers that they came from, and commands select and report by those."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import ROOT, SAMPLES, assert_same, normal, open_session, parse
from helpers import run_in_process as run
from layered import BLOCKS, WIDTH, network

import graphpass
from graphpass.driver import layer_costs
from graphpass.formats.save import save_model
from graphpass.graph.layers import layers_of, layers_of_all
from graphpass.graph.walk import nested_nodes
from graphpass.runtime.profiles import profiler_events
from graphpass.runtime.setup import SessionSetup


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("/encoder/layer.2/attention/MatMul_1", ("encoder.layer.2.attention",)),
        ("/neck/neck.0/neck.0.1/layers.0/Conv", ("neck.0.1.layers.0",)),
        ("model/dense_1/BiasAdd", ("model.dense_1",)),
        ("/Add", ()),
        ("Conv_12", ()),
    ],
)
def test_the_layer_in_a_name(name, layers):
    assert layers_of(ir.node("Relu", [], name=name)) == layers


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize("sample", ["mlp", "lstm", "transformer_block"])
def test_no_pass_loses_the_layers(sample, target):
    model = onnx.load(SAMPLES / f"{sample}.onnx")
    for index, node in enumerate(model.graph.node):
        node.name = f"/part.{index}/{node.op_type}"
    products = {
        f"part.{i}" for i, n in enumerate(model.graph.node) if n.op_type in ("Gemm", "MatMul")
    }
    graphpass.optimize(model, "out.onnx", target=target, check=False, library=False)
    nodes = list(nested_nodes(ir.load("out.onnx").graph))
    # A view of an input, which is there to part its dims from those of others, is in none.
    assert all(layers_of(node) or node.op_type == "Reshape" for node in nodes)
    assert products <= set(layers_of_all(nodes))


def test_a_folded_norm_stays_among_the_layers_of_its_convolution():
    text = """g (float[1,2,4,4] x) => (y) { ["/conv/Conv"] c = Conv (x, w)
        ["/norm/BatchNormalization"] y = BatchNormalization (c, v, v, v, v) }"""
    model = parse(text, w=normal(2, 2, 1, 1), v=abs(normal(2)))
    graphpass.optimize(model, "out.onnx", target="portable", check=False)
    assert list(map(layers_of, ir.load("out.onnx").graph)) == [("conv", "norm")]


def test_a_dump_of_some_layers():
    onnx.save(network(by_metadata=True), "m.onnx")
    text = run("dump", "m.onnx", "--layer", "*.blocks.1").out
    assert re.findall(r"\] (\w+) = [A-Z]", text) == ["p1", "d1", "t1", "s1", "n1"]
    assert "# layer: net.blocks.1.act\n  [node_t1] t1" in text and " w1 = " in text
    assert " w0 = " not in text
    last = run("dump", "m.onnx", "--layer", "*.2", "--passes").out.rpartition("# ---- ")[2]
    assert " n2 = graphpass." in last and " n0 = " not in last and "\n<domain" in last
    drawing = run("dump", "m.onnx", "--layer", "net.head", "--dot", "-").out
    assert "net.head" in drawing and "Tanh" not in drawing
    done = run("dump", "m.onnx", "--layer", "blocks.1")
    assert done.returncode == 2 and "Did you mean 'net.blocks.1'?" in done.err


def test_a_block_is_cut_out_by_its_layer():
    whole, x = network(), normal(3, WIDTH)
    graphpass.optimize(whole, "all.onnx", outputs="net.blocks.*", check=False, library=False)
    session = open_session("all.onnx")
    assert [output.name for output in session.get_outputs()] == ["n0", "n1", "n2"]
    first, second, _ = session.run(None, {"x": x})
    graphpass.optimize(whole, "one.onnx", start_at="net.blocks.1", outputs="/net/blocks.1")
    assert_same(open_session("one.onnx").run(None, {"n0": first}), [second])


def test_a_remark_names_what_the_dump_shows():
    text = 'g (float[n,8] x) => (y) { ["/head/MatMul"] y = MatMul (x, w) }'
    onnx.save(parse(text, w=normal(8, 2)), "m.onnx")
    assert "MatMul /head/MatMul in head: " in run("dump", "m.onnx", "--remarks").out
    assert '# layer: head\n  ["/head/MatMul"] y' in run("dump", "m.onnx").out


def test_the_report_on_precision_names_layers():
    result = graphpass.optimize(
        network(by_metadata=True), "out.onnx", precision=16, target="portable"
    )
    assert {"net.blocks.0.dense", "net.head"} <= {layer.layer for layer in result.precision.layers}


def test_the_plugin_of_the_manual_builds_a_node_in_the_layer_of_the_old_one():
    manual = (ROOT / "docs/passes.md").read_text().partition("## Custom passes")[2]
    Path("plugin.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    text = """g (float[n,8] x) => (float[n,8] y) <float two = {2}, float three = {3}> {
        ["/a/Pow"] s = Pow (x, two) ["/b/Pow"] c = Pow (s, three) ["/c/Pow"] y = Pow (c, two) }"""
    result = graphpass.optimize(parse(text), "out.onnx", plugins=["plugin.py"], passes="square")
    nodes = [(node.op_type, *layers_of(node)) for node in ir.load("out.onnx").graph]
    assert result.check.passed and nodes == [("Mul", "a"), ("Pow", "b"), ("Mul", "c")]


def test_costs_by_layer_before_and_after():
    onnx.save(network(), "m.onnx")
    graphpass.optimize("m.onnx", check=False)
    inputs, options = {"x": normal(256, WIDTH)}, {"seconds": 0, "by_op": False, "by_layer": True}
    results = graphpass.bench(["m.onnx", "m.opt.onnx"], inputs=inputs, **options)
    work = {f"net.blocks.{n}.dense": 256 * WIDTH * WIDTH for n in range(BLOCKS)}
    work["net.head"] = 256 * WIDTH * 32
    assert [result.library for result in results] == [False, False, True]
    for result in results:
        costs = {cost.layer: cost for cost in result.layers}
        assert {name: c.multiply_adds for name, c in costs.items() if c.multiply_adds} == work
        assert costs["net.blocks.2.dense"].parameters == WIDTH * WIDTH + WIDTH
        assert all(costs[name].seconds > 0 for name in work) and "" not in costs


def test_the_tree_folds_the_blocks_that_repeat():
    onnx.save(network(), "m.onnx")
    done = run(
        "bench", "m.onnx", "--by-layer", "--dim", "n=512", "--seconds", 0, "--json", "r.json"
    )
    assert re.search(r"\n  blocks\.\{0\.\.2\} +12\.5k +6\.29M .*\n    dense +12\.5k", done.out)
    (result,) = json.loads(Path("r.json").read_text())["results"]
    assert set(result["layers"][0]) == {"layer", "seconds", "parameters", "multiply_adds"}


LOOP = """y = Loop (three, "", x) <body = b (int64 i, bool go, float[2,4,6] v) => (bool on, r) {
    on = Identity (go) r = MatMul (v, square) }>"""


@pytest.mark.parametrize(
    ("body", "weights", "count"),
    [
        ("y = MatMul (x, w)", (6, 5), 2 * 4 * 6 * 5),
        ("f = Flatten (x) y = Gemm <transB = 1> (f, w)", (5, 24), 2 * 24 * 5),
        ("y = Conv <group = 2> (x, w)", (8, 2, 3), 2 * 8 * 4 * 2 * 3),
        ("y = ConvTranspose (x, w)", (4, 3, 2), 2 * 4 * 6 * 3 * 2),
        ('y = Einsum <equation = "...i,ij->...j"> (x, w)', (6, 5), 2 * 4 * 6 * 5),
        ('y = Einsum <equation = "abi,ij,kj->abk"> (x, w, w)', (6, 5), 2 * 8 * 6 * 5),
        ("y = com.microsoft.FusedMatMul <transA = 1> (x, w)", (4, 5), 2 * 6 * 4 * 5),
        ("v = MatMul (w, w) y = MatMul (x, v)", (6, 6), 48 * 6),
        ("y = RNN <hidden_size = 6> (x, w, w)", (1, 6, 6), 2 * 4 * 2 * 36),
        ("y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x)", (1,), 2 * 48 * 4),
        (LOOP.replace("square", "w"), (6, 6), 3 * 48 * 6),
    ],
)
def test_multiply_adds(body, weights, count):
    model = parse(f"g (float[2,4,6] x) => (y) {{ {body} }}", w=normal(*weights), three=3)
    (result,) = graphpass.bench([model], seconds=0, by_op=False, by_layer=True)
    assert sum(cost.multiply_adds for cost in result.layers) == count


def test_a_layer_with_brackets_is_selected_by_its_name():
    onnx.save(parse('g (float[2] x) => (y) { ["/blocks[0]/Neg"] y = Neg (x) }'), "m.onnx")
    assert "y = Neg" in run("dump", "m.onnx", "--layer", "blocks[0]").out


def test_a_quantized_convolution_keeps_its_own_time():
    steps, weights = "", {"s": np.float32(0.1), "z": np.uint8(128), "zw": np.int8(0)}
    for n in range(3):
        steps += f"q{n} = QuantizeLinear (x{n}, s, z) d{n} = DequantizeLinear (q{n}, s, z) "
        steps += (
            f'v{n} = DequantizeLinear (w{n}, s, zw) ["/c{n}/Conv"] x{n + 1} = Conv (d{n}, v{n}) '
        )
        weights[f"w{n}"] = (normal(32, 32, 1, 1, seed=n) * 9).astype(np.int8)
    steps += "q = QuantizeLinear (x3, s, z) y = DequantizeLinear (q, s, z)"
    onnx.save(parse(f"g (float[1,32,8,8] x0) => (y) {{ {steps} }}", **weights), "m.onnx")
    model = layer_costs._opened(Path("m.onnx"))
    setup = SessionSetup(save_model(model, Path("named.onnx"))[0], optimized=True)
    profiler_events(setup, [], saved := Path("run.onnx").absolute())
    as_run = onnx.load(saved)
    sources = layer_costs._sources(model, as_run)
    convs = (node for node in as_run.graph.node if node.op_type == "QLinearConv")
    assert [layers_of_all(sources[node.name]) for node in convs] == [("c0",), ("c1",), ("c2",)]
