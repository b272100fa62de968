from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import graphpass

DATA = Path(__file__).parent.parent / "data" / "torchscript"
CASES = sorted(path.stem for path in DATA.glob("*.txt"))
WITHOUT_KERNELS = pytest.mark.filterwarnings("ignore:the model runs without its kernels")


def stored(name, kind):
    with np.load(DATA / f"{name}.npz") as arrays:
        return {key.split("/")[1]: arrays[key] for key in arrays if key.startswith(kind)}


def convert(source, **options):
    result = graphpass.optimize(source, "out.onnx", check=False, **options)
    return result, onnx.load("out.onnx")


def assert_matches_torch(name, extra_inputs=()):
    session = graphpass.session("out.onnx")
    names = (value.name for value in session.get_inputs())
    feed = dict(zip(names, stored(name, "input").values(), strict=False)) | dict(extra_inputs)
    for got, want in zip(session.run(None, feed), stored(name, "result").values(), strict=True):
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(got, want, strict=True)
            continue
        rtol = 1e-3 if want.dtype == np.float16 else 1e-4  # float16 has three digits.
        np.testing.assert_allclose(got, want, rtol=rtol, atol=1e-5, strict=True)


def input_names(name):
    """The graph's tensor inputs, whose ranks a scripted graph does not give."""
    header = (DATA / f"{name}.txt").read_text().split("):\n")[0]
    lines = [line for line in header.splitlines() if "__torch__" not in line and "?" not in line]
    return [line.split("%")[1].split(" :")[0] for line in lines]


@pytest.mark.parametrize("sizes", [pytest.param("static", marks=WITHOUT_KERNELS), "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_matches_torch(name, sizes):
    weights, inputs = stored(name, "weight"), stored(name, "input").values()
    np.savez("weights.npz", **weights)
    shapes = {
        input_name: data.shape if sizes == "static" else [f"n{i}", *data.shape[1:]]
        for i, (input_name, data) in enumerate(zip(input_names(name), inputs, strict=True))
    }
    # Kernels take any size, so one library for each graph is enough.
    options = {"weights": "weights.npz", "shapes": shapes, "library": sizes == "dynamic"}
    _, model = convert(DATA / f"{name}.txt", **options)
    onnx.checker.check_model(model, full_check=True)
    assert_matches_torch(name)


def test_a_scripted_lstm_cell_needs_no_options_to_end_as_two_matmuls_and_a_group():
    result, model = convert(DATA / "lstm_cell.script.txt")
    ops = Counter(node.op_type for node in model.graph.node if node.op_type != "Transpose")
    assert (ops["MatMul"], result.groups, ops.total()) == (2, 1, 3)
    assert [value.name for value in model.graph.input][:3] == ["x", "hx", "cx"]
    assert "Assumed: 2 for cx, 1 for b_ih, 1 for b_hh" in result.notes[0]
    assert_matches_torch("lstm_cell.script")


def test_a_scripted_loop_stays_a_loop_where_its_length_is_dynamic():
    _, model = convert(DATA / "lstm_layer.script.txt")
    assert "Loop" in {node.op_type for node in model.graph.node}
    assert_matches_torch("lstm_layer.script")


def test_weights_that_are_not_given_become_inputs_and_the_check_runs():
    result = graphpass.optimize(DATA / "mlp.trace.txt", "out.onnx", measure=False)
    assert result.check.passed
    assert "4 became inputs" in result.notes[0]
    assert_matches_torch("mlp.trace", stored("mlp.trace", "weight"))


def test_safetensors():
    safetensors.numpy.save_file(stored("mlp.script", "weight"), "w.safetensors")
    convert(DATA / "mlp.script.txt", weights="w.safetensors")
    assert_matches_torch("mlp.script")


def test_linear_is_one_op_until_decompose():
    _, model = convert(DATA / "mlp.trace.txt", passes="simplify")
    assert [node.op_type for node in model.graph.node] == ["Gemm", "Relu", "Gemm", "Softmax"]


def test_dtype_applies_to_inputs_without_one():
    _, model = convert(DATA / "lstm_cell.script.txt", dtypes={"*": "float64"})
    assert model.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.DOUBLE


def test_the_2018_form():
    text = b"""graph(%0 : Float(2, 3)
          %1 : Dynamic
          %2 : Float(4!, 3!)) {
      %3 : Float(3!, 4!) = aten::t(%2)
      %4 : Dynamic = aten::addmm[beta={2}, alpha={0.5}](%1, %0, %3), scope: Net/Linear[fc]
      %5 : Float(2!, 2), %6 : Float(2!, 2) = aten::chunk[chunks=2, dim=1](%4)
      %7 : Float(2, 2) = aten::add[alpha={3}](%5, %6)
      %8 : Dynamic = aten::cat[dim=0](%7, %5)
      return (%7, %8);
    }"""
    convert(text, shapes={"input_1": [4]})
    x, b, w = (np.random.default_rng(0).random(s, np.float32) for s in [(2, 3), 4, (4, 3)])
    got = graphpass.session("out.onnx").run(None, {"input_0": x, "input_1": b, "input_2": w})
    left, right = np.split(2 * b + 0.5 * x @ w.T, 2, axis=1)
    np.testing.assert_allclose(got[1], np.concatenate([left + 3 * right, left]), rtol=1e-5)


def test_rounded_constants_are_never_used_as_weights():
    text = b"""graph(%x : Float(2)):
      %self.bias : Float(2) = prim::Constant[value= 0.2075  0.1426 [ CPUFloatType{2} ]]()
      %y : Float(2) = aten::mul(%x, %self.bias)
      return (%y)"""
    _, model = convert(text)
    assert [value.name for value in model.graph.input] == ["x", "bias"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%y : Tensor = aten::fft_fft(%x)", r":2:17: aten::fft_fft: .*not supported.*torch.onnx"),
        ('%y : Tensor = prim::CallMethod[name="f"](%x)', r":2:17: .*not inlined.*inlined_graph"),
        ("%y : Tensor = aten::relu(%z)", r":2:28: %z is not defined"),
        ("%x : Tensor = aten::relu(%x)", r":2:3: %x is assigned twice"),
        ("%y : Tensor aten::relu(%x)", r":2:\d+: expected '='"),
        ("%y : Tensor = aten::relu(%x, %x)", r":2:17: aten::relu: .*these arguments"),
        (
            "%s : str = aten::str(%x)\n%t : str = aten::add(%s, %s)\n%y : bool = aten::eq(%s, %t)",
            r":4:13: aten::eq: .*string that is not known",
        ),
        (
            "%r : Tensor = aten::flatten(%x)\n%s : Tensor = aten::relu_(%r)\n"
            "%y : Tensor = aten::neg(%x)",
            r":4:15: aten::neg: .*may or may not share memory",
        ),
    ],
)
def test_errors_give_the_line_and_the_way_out(body, message):
    with pytest.raises(graphpass.InputError, match=message):
        convert(f"graph(%x : Float(2, 2)):\n  {body}\n  return (%y)".encode())


def scaled_by(scalar, then="neg(%p)", kind="Double"):
    return f"""graph(%x : Float(2)):
      %c : {kind}(requires_grad=0, device=cpu) = prim::Constant[value={{{scalar}}}]()
      %p : Float(2) = aten::mul(%x, %c)
      %y : Float(2) = aten::{then}
      return (%y)""".encode()


@pytest.mark.parametrize(
    ("scalar", "then"),
    [("6.28319", "neg(%p)"), ("1.4427", "neg(%p)"), ("1.67772e+07", "neg(%p)"), ("1", "acos(%p)")],
)
def test_a_scalar_that_lost_digits_gets_a_warning(scalar, then):
    (note,) = convert(scaled_by(scalar, then), passes="")[0].notes
    assert ":2: torch prints a traced scalar with six digits" in note and f"({scalar})" in note


@pytest.mark.parametrize("scalar", "1 0.1 65535 1e+09 1e-05 0.015625 -inf 6.283185307".split())
def test_a_whole_scalar_gets_no_warning(scalar):
    assert not convert(scaled_by(scalar), passes="")[0].notes


def test_an_integer_is_printed_whole():
    assert not convert(scaled_by("1", "acos(%p)", "Long"), passes="")[0].notes


def test_a_frozen_weight_of_one_element_comes_from_the_weights():
    text = b"""graph(%x : Float(1)):
      %self.gain : Float(1) = prim::Constant[value={0.333333}]()
      %y : Float(1) = aten::mul(%x, %self.gain)
      return (%y)"""
    np.savez("w.npz", gain=np.float32([1 / 3]))
    result, _ = convert(text, weights="w.npz", passes="")
    assert graphpass.session("out.onnx").run(None, {"x": np.float32([3])})[0] == 1
    assert not result.notes


def test_doubling_an_image_is_one_resize():
    np.savez("w.npz", **stored("decoder.trace", "weight"))
    _, model = convert(DATA / "decoder.trace.txt", weights="w.npz", passes="simplify")
    ops = Counter(node.op_type for node in model.graph.node)
    assert (ops["Resize"], ops["Range"]) == (2, 0)


def test_a_missing_weight_is_named():
    weights = stored("mlp.trace", "weight")
    weights["0.weights"] = weights.pop("0.weight")
    np.savez("w.npz", **weights)
    with pytest.raises(graphpass.InputError, match=r"no '0.weight'. Did you mean '0.weights'"):
        convert(DATA / "mlp.trace.txt", weights="w.npz")
