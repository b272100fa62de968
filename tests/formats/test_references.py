"""A dump refers to the weights of its model, and parses back."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import ROOT, normal, parse
from helpers import run_in_process as run
from layered import network

import graphpass


def dump(model="m.onnx", text="m.onnxtxt"):
    done = run("dump", model)
    assert done.returncode == 0
    Path(text).write_text(done.out)
    return done.out


def rewritten(path):
    graphpass.optimize(path, "out.onnx", passes="", check=False, external_data=False)
    return onnx.load("out.onnx")


def stored_in_every_way():
    text = """g (float[n,200] x, bool c) => (y, z, words) {
        k = Constant <value = float {0}> () a = MatMul (x, large) b = Mul (a, k) d = Add (b, typed)
        y = If (c) <then_branch = t () => (p) { p = Add (d, inner) },
                    else_branch = e () => (q) { q = Add (d, twin) }>
        z = Cast <to = 1> (varints) words = Identity (strings) }"""
    model = parse(text, large=normal(200, 100), twin=normal(100, seed=1))
    tensor, graph = onnx.helper.make_tensor, model.graph
    graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(normal(100, seed=1)))
    graph.node[4].attribute[0].g.initializer.append(tensor("inner", 1, [100], normal(100, seed=2)))
    graph.initializer.append(tensor("typed", 1, [100], normal(100)))
    graph.initializer.append(tensor("varints", onnx.TensorProto.INT8, [100], np.arange(-50, 50)))
    graph.initializer.append(tensor("strings", 8, [100], [b"word %d" % n for n in range(100)]))
    model.doc_string, graph.node[1].doc_string = "about the model", "about a node"
    model.metadata_props.add(key="labels", value="cat,dog")
    return model


@pytest.mark.parametrize("is_external", [False, True])
def test_a_dump_is_small_and_the_same_model(is_external):
    onnx.save(stored_in_every_way(), "m.onnx", save_as_external_data=is_external, location="m.data")
    text = dump()
    assert len(text) < 2500 and text.count('["location": ') == 7
    assert rewritten("m.onnxtxt") == rewritten("m.onnx")
    assert dump("m.onnxtxt", "again.onnxtxt") == text
    assert run("check", "m.onnx", "m.onnxtxt").returncode == 0
    assert graphpass.optimize("m.onnxtxt", check=False).data == (
        Path("m.opt.onnx.data") if is_external else None
    )


@pytest.mark.parametrize(
    "trap", sorted((ROOT / "tests/data/traps").glob("*.onnxtxt")), ids=lambda p: p.stem
)
def test_the_dump_of_each_trap_is_a_fixed_point(trap):
    graphpass.optimize(trap, "m.onnx", passes="", check=False)
    assert dump() == dump("m.onnxtxt", "again.onnxtxt")


@pytest.mark.parametrize("by_metadata", [False, True])
def test_an_edit_fails_at_its_op_and_in_its_layer(by_metadata):
    onnx.save(network(by_metadata=by_metadata), "m.onnx")
    text = dump()
    assert "model.py" not in text
    Path("m.onnxtxt").write_text(text.replace("Tanh (d1)", "Sigmoid (d1)"))
    start = graphpass.check("m.onnx", "m.onnxtxt").failure.divergence
    assert (start.value, start.op_type, start.layer) == ("t1", "Sigmoid", "net.blocks.1.act")


def test_the_dump_of_an_optimized_model_uses_its_library():
    graphpass.optimize(network(), "m.onnx", check=False)
    dump()
    report = graphpass.check(network(), "m.onnxtxt")
    assert report.passed and any(run.library for run in report.runs)


@pytest.mark.parametrize("place", ["m.onnxtxt", "a/m.onnxtxt", "a/b/m.onnxtxt"])
def test_it_may_be_saved_in_any_folder_on_the_way(place):
    Path("a/b").mkdir(parents=True)
    onnx.save(network(), "a/b/m.onnx")
    assert str(Path.cwd()) not in dump(Path("a/b/m.onnx").absolute(), place)
    assert rewritten(place) == rewritten("a/b/m.onnx")


def flip_a_weight():
    data = bytearray(Path("m.onnx").read_bytes())
    data[len(data) // 2] ^= 1
    Path("m.onnx").write_bytes(data)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (flip_a_weight, "m.onnx has changed"),
        (lambda: os.truncate("m.onnx", 2000), "m.onnx has changed"),
        (lambda: Path("m.onnx").rename("moved.onnx"), "'m.onnx', which has moved"),
    ],
)
def test_a_file_that_has_changed_or_moved(change, cause):
    onnx.save(network(), "m.onnx")
    dump()
    change()
    done = run("optimize", "m.onnxtxt")
    assert done.returncode == 2 and cause in done.err


@pytest.mark.parametrize("location", ["../m.onnx", "{}/m.onnx", "link.onnx"])
def test_a_reference_cannot_leave_its_folder(location):
    onnx.save(network(), "m.onnx")
    Path("inner").mkdir()
    Path("inner/link.onnx").symlink_to("../m.onnx")
    Path("inner/m.onnxtxt").write_text(dump().replace("m.onnx", location.format(Path.cwd())))
    done = run("dump", "inner/m.onnxtxt")
    assert done.returncode == 2 and "of the model's folder" in done.err.replace("outside", "of")


def test_the_model_behind_a_dump_is_not_replaced_by_its_output():
    onnx.save(network(), "m.onnx")
    dump()
    shutil.copy("m.onnx", "copy.onnx")
    assert run("optimize", "m.onnxtxt", "-o", "m.onnx", "--no-check").returncode == 2
    assert Path("m.onnx").read_bytes() == Path("copy.onnx").read_bytes()


def test_a_weight_that_no_file_holds_is_an_error_and_not_a_guess():
    with pytest.raises(graphpass.InputError, match="this weight was left out"):
        graphpass.check(network(), next(graphpass.dump(network())).text().encode())


def test_an_edit_inside_nested_branches_fails_at_its_op():
    inner = """<then_branch = t () => (p) { a = Tanh (x) p = Mul (a, w) },
        else_branch = e () => (q) { q = Neg (x) }>"""
    text = f"""g (float[n,100] x, bool c, bool d) => (y) {{ y = If (c)
        <then_branch = u () => (r) {{ r = Abs (x) }},
         else_branch = v () => (s) {{ i = If (d) {inner} s = Exp (i) }}> }}"""
    onnx.save(parse(text, w=normal(100)), "m.onnx")
    Path("m.onnxtxt").write_text(dump().replace("Tanh", "Sigmoid"))
    start = graphpass.check("m.onnx", "m.onnxtxt").failure.divergence
    assert (start.value, start.op_type) == ("a", "Sigmoid")


def with_patches():
    text = """g (float[1,2] x) => (y, z, n) {
        y = Add (x, sparse) z = Add (x, odd) n = Cast <to = 1> (nibbles) }"""
    model = parse(text, opset=21)
    graph, tensor = model.graph, onnx.helper.make_tensor
    graph.initializer.append(tensor("odd", 1, [2], [-np.nan, 3.0]))
    graph.initializer.append(tensor("nibbles", onnx.TensorProto.INT4, [2], [1, 2]))
    parts = tensor("sparse", 1, [1], [7.0]), tensor("at", 7, [1], [1])
    graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2]))
    graph.input[0].type.denotation = "TENSOR"
    graph.node[0].doc_string = "kept"
    return model


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{0.0, 7.0}", "{0.0, 8.0}"),
        ("{nan, 3.0}", "{nan, 4.0}"),
        ("nibbles = {}", "nibbles = {3}"),
        ("float[1,2] x", "float[n,2] x"),
    ],
)
def test_no_patch_undoes_an_edit(old, new):
    onnx.save(with_patches(), "m.onnx")
    Path("m.onnxtxt").write_text(dump().replace("Add (x, sparse)", "Sub (x, sparse)"))
    graph = rewritten("m.onnxtxt").graph
    assert (graph.node[0].op_type, graph.node[0].doc_string) == ("Sub", "kept")
    assert np.signbit(onnx.numpy_helper.to_array(graph.initializer[0])[0])
    Path("m.onnxtxt").write_text(dump().replace(old, new))
    assert "would undo an edit" in run("dump", "m.onnxtxt").err


def test_no_declared_shape_outlives_an_edit():
    text = "g (float[1,4] x) => (y) <float[1,4] g> { g = com.microsoft.Gelu (x) y = Shape (g) }"
    onnx.save(parse(text), "m.onnx")
    Path("m.onnxtxt").write_text(dump().replace("float[1,4] x", "float[n,4] x"))
    assert not rewritten("m.onnxtxt").graph.value_info[0].type.tensor_type.HasField("shape")


def test_functions_that_share_a_name_keep_their_layers():
    body = '<domain: "f", opset_import: ["": 20]> {0} (a) => (b) {{ ["/{0}/Neg"] b = Neg (a) }}'
    text = """<ir_version: 10, opset_import: ["": 20, "f": 1]>
        g (float[2] x) => (y) { h = f.first (x) y = f.second (h) }"""
    onnx.save(parse(text + body.format("first") + body.format("second")), "m.onnx")
    assert dump() == dump("m.onnxtxt", "again.onnxtxt")


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [("layer: net.head", "layer: \\u{d800}", 0), ('"offset": "', '"offset": "x', 2)],
)
def test_odd_edits(old, new, status):
    onnx.save(network(), "m.onnx")
    Path("m.onnxtxt").write_text(dump().replace(old, new))
    done = run("dump", "m.onnxtxt")
    assert done.returncode == status and ("bad offset" in done.err) == bool(status)
