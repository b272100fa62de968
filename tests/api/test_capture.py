"""An export that goes wrong is traced to its layer, from the inner values of its module."""

import json
import stat
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import normal, open_session, parse
from helpers import run_in_process as run
from layered import BLOCKS, WIDTH, Module, Tensor, module, network

import graphpass

X = normal(4, WIDTH)


def capture(*inputs):
    with graphpass.capture(net := module(), "c.npz"):
        for x in inputs or [X]:
            net(Tensor(x))
    return net


def wrong_in(block, **options):
    return network([1e-2 if n == block else 1e-5 for n in range(BLOCKS)], **options)


def test_a_right_export_matches_on_each_call():
    net = capture(X, normal(2, WIDTH))
    report = graphpass.check(network(), expected="c.npz")
    assert report.passed and {run.shapes["x"][0] for run in report.runs} == {4, 2}
    assert stat.S_IMODE(Path("c.npz").stat().st_mode) == 0o600
    assert not any(each.before or each.after for _, each in net.named_modules())


@pytest.mark.parametrize("by_metadata", [False, True])
@pytest.mark.parametrize("block", range(BLOCKS))
def test_a_wrong_epsilon_is_traced_to_its_layer(block, by_metadata):
    capture()
    onnx.save(wrong_in(block, by_metadata=by_metadata), "m.onnx")
    done = run("check", "m.onnx", "--expected", "c.npz")
    assert done.returncode == 1 and f"in the layer 'net.blocks.{block}.norm'" in done.out


def test_a_layer_that_the_exporter_has_merged_into_the_one_before_is_not_blamed():
    capture()
    model = wrong_in(1)
    for node in model.graph.node:
        node.name = node.name.replace("/act/", "/dense/")
    assert graphpass.check(model, expected="c.npz").failure.divergence.layer == "net.blocks.1.norm"


@pytest.mark.parametrize(
    ("keys", "layer"),
    [("n{}", "net.blocks.1.norm"), ("net.blocks.{}", "net.blocks.1")],
    ids=["values", "layers"],
)
def test_inner_values_under_your_own_keys(keys, layer):
    right = network()
    right.graph.output.extend(onnx.ValueInfoProto(name=f"n{n}") for n in range(BLOCKS))
    y, *inner = open_session(right).run(None, {"x": X})
    expected = {"y": y, **{keys.format(n): array for n, array in enumerate(inner)}}
    start = graphpass.check(wrong_in(1), inputs={"x": X}, expected=expected).failure.divergence
    assert (start.value, start.layer) == ("n1", layer)
    del expected["y"]
    with pytest.raises(graphpass.InputError, match="no output of the model"):
        graphpass.check(wrong_in(1), inputs={"x": X}, expected=expected)


def test_what_cannot_be_traced_says_why():
    capture()
    model = wrong_in(0)
    for node in model.graph.node:
        node.name = ""
    report = graphpass.check(model, expected="c.npz")
    assert not report.passed and "names none of the captured layers" in report.notes[0]
    report = graphpass.check(model, inputs="c.npz", expected={"y": normal(4, 32)})
    assert "graphpass.capture" in report.notes[0]


def test_a_capture_of_another_module_is_refused():
    capture()
    model = parse(f"g (float[n,{WIDTH}] x) => (a, b) {{ a = Neg (x) b = Abs (x) }}")
    with pytest.raises(graphpass.InputError, match="Capture the module that was exported"):
        graphpass.check(model, expected="c.npz")


def test_nothing_is_lost_or_left_behind():
    np.savez("c.npz", mine=X)
    with pytest.raises(graphpass.InputError, match="not a capture"):
        capture()
    assert list(np.load("c.npz")) == ["mine"]
    with pytest.raises(graphpass.InputError, match="was not called"):  # noqa: SIM117
        with graphpass.capture(net := module(), "other.npz"):
            net.forward(Tensor(X))
    assert not Path("other.npz").exists()


@pytest.mark.parametrize(
    ("change", "cause"), [({"version": 2}, "newer graphpass"), ({"calls": [{}]}, "damaged")]
)
def test_a_capture_that_cannot_be_read(change, cause):
    capture()
    arrays = dict(np.load("c.npz"))
    np.savez(
        "c.npz", **arrays | {"manifest": json.dumps(json.loads(str(arrays["manifest"])) | change)}
    )
    with pytest.raises(graphpass.InputError, match=cause):
        graphpass.check(network(), expected="c.npz")


def test_a_layer_that_the_export_has_lost_is_named():
    capture()
    model = network()
    (lost,) = (node for node in model.graph.node if node.output == ["n0"])
    model.graph.node.remove(lost)
    for node in model.graph.node:
        node.input[:] = ["s0" if name == "n0" else name for name in node.input]
    start = graphpass.check(model, expected="c.npz").failure.divergence
    assert start.layer == "net.blocks.0"
    assert "'net.blocks.0.norm', which the exporter has merged" in start.or_earlier


def test_a_node_between_layers_is_named():
    capture()
    model = network()
    model.graph.node[-1].input[0] = "between"
    model.graph.node.insert(
        len(model.graph.node) - 1, onnx.helper.make_node("Neg", ["n2"], ["between"])
    )
    assert "or at the Neg node" in graphpass.check(model, expected="c.npz").summary()


@dataclass
class Result:
    first: Tensor
    others: list


class Scaling(Module):
    def forward(self, x, factor=2.0):
        return Result(Tensor(x.array * np.float32(factor)), [{"first": Tensor(-x.array)}])


@pytest.mark.parametrize(
    ("outputs", "verdict", "note"),
    [
        ("first, aux", "match", ""),
        ("first", "match", "lacks 1"),
        ("first, aux, c", "inconclusive", ""),
    ],
)
def test_numbers_and_nested_results(outputs, verdict, note):
    with graphpass.capture(net := Scaling(None), "c.npz"):
        net(Tensor(X))
    text = f"g (float[n,{WIDTH}] a, float k) => ({outputs}) "
    model = parse(text + "{ first = Mul (a, k) aux = Neg (a) c = Abs (a) }")
    report = graphpass.check(model, expected="c.npz")
    assert report.verdict == verdict and note in " ".join(report.notes)
