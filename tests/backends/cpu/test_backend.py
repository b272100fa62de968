"""What goes into a kernel's name and into a library, and which decisions the target makes."""

import dataclasses

import onnx
import onnx_ir as ir
import pytest
from helpers import normal, parse

import graphpass
from graphpass.backends.cpu import layouts
from graphpass.backends.cpu.backend import CpuBackend
from graphpass.backends.cpu.families.conv import PackConv
from graphpass.backends.cpu.families.table import FAMILIES, FAMILY_PASSES
from graphpass.backends.cpu.isa import Feature
from graphpass.kernels.anchor import ANCHOR
from graphpass.kernels.types import UnsupportedError, element_type
from graphpass.passes.base import Context
from graphpass.passes.precision import APPROXIMATE
from graphpass.pipeline.targets import CPU

MATMUL = parse("g (float[n,128] x) => (y) { y = MatMul (x, w) }", w=normal(128, 128))
POINTWISE = parse("g (float[n] x) => (y) { t = Tanh (x) y = Neg (t) }")


def kernel_name(model):
    graphpass.optimize(model, "out.onnx", check=False, library=False)
    (function,) = onnx.load("out.onnx").functions
    return function.name


def test_another_panel_width_gives_another_name_and_does_not_build(monkeypatch):
    usual = kernel_name(MATMUL)
    assert kernel_name(MATMUL) == usual
    monkeypatch.setattr(layouts, "PANEL", 32)
    assert kernel_name(MATMUL) != usual
    with pytest.raises(graphpass.InputError, match="takes GP_PANEL for 32"):
        graphpass.optimize(MATMUL, "out.onnx", check=False)


def test_another_version_gives_another_name(monkeypatch):
    usual = kernel_name(POINTWISE)
    monkeypatch.setattr(CpuBackend, "version", CpuBackend.version + 1)
    assert kernel_name(POINTWISE) != usual


@pytest.mark.parametrize(("model", "family"), [(POINTWISE, "pointwise"), (MATMUL, "matmul")])
def test_a_library_holds_only_the_families_that_it_uses(model, family):
    library = graphpass.optimize(model, "out.onnx", check=False).library.read_bytes()
    held = {f.unit for f in FAMILIES.values() if f"gp_run_{f.unit}_".encode() in library}
    assert held == {family}


def test_a_users_library_is_not_traced(untraced):
    result = graphpass.optimize(POINTWISE, "out.onnx", measure=False)
    assert result.check.passed and b"_trace" not in result.library.read_bytes()


def test_a_group_that_cannot_be_lowered_leaves_a_remark():
    result = graphpass.optimize(MATMUL, "out.onnx", passes="pack-matmul,lower", check=False)
    (remark,) = result.passes[-1].remarks
    assert "inlined" in remark.reason and "`fuse` has not put in a group" in remark.reason


def test_an_unknown_element_type_is_an_error():
    assert element_type(ir.DataType.INT64).bytes == 8
    with pytest.raises(UnsupportedError, match="COMPLEX64"):
        element_type(ir.DataType.COMPLEX64)


@pytest.mark.parametrize(("channels", "lanes"), [(16, 0), (32, 8), (160, 16)])
def test_winograd_needs_more_channels_with_wider_vectors(channels, lanes):
    text = f"g (float[1,{channels},n] x) => (y) {{ y = Conv (x, w) }}"
    (anchor,) = anchors_for(parse(text, w=normal(channels, channels, 3)), "avx512", "avx2")
    assert anchor.winograd_lanes == lanes


def test_a_convolution_gets_a_kernel_only_on_the_instruction_sets_where_that_pays():
    layers = " ".join(f"x{n + 1} = Conv (x{n}, w)" for n in range(6))
    model = parse(
        f"g (float[1,32,h,v] x0) => (y) {{ {layers} y = Sin (x6) }}", w=normal(32, 32, 1, 1)
    )
    assert not anchors_for(model, "avx2")
    (anchor,) = anchors_for(model, "avx512", "avx2")
    assert anchor.needs == (Feature.AVX512,)


def test_tuning_tries_each_family_left_out_and_each_choice_of_the_convolution():
    assert all(None in kind().alternatives() for kind in FAMILY_PASSES.values())
    assert PackConv().alternatives() == [
        PackConv(images=True),
        PackConv(images=False),
        PackConv(regions=False),
        None,
    ]


def anchors_for(model, *arches):
    target = dataclasses.replace(CPU, backend=CPU.backend.for_arches(arches))
    context = Context(ir.from_proto(model), target)
    APPROXIMATE.set(context.model, True)
    PackConv(regions=False).run(context)
    return [ANCHOR.require(function) for function in context.model.functions.values()]


def test_the_default_pipeline_steers_onnxruntime_away_from_skip_layer_norm():
    model = parse("""
        g (float[a,b,32] x, float[a,b,32] skip, float[32] gain) => (y) {
            sum = Add (x, skip)
            y = LayerNormalization (sum, gain)
        }""")
    graphpass.optimize(model, "out.onnx", check=False, library=False)
    (function,) = onnx.load("out.onnx").functions
    assert [node.op_type for node in function.node] == ["Sum", "LayerNormalization"]
