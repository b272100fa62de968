"""Which kernels a library holds for each instruction set, and which of them a CPU registers."""

import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
from family_cases import integers
from helpers import normal, open_session, parse
from kernel_cases import variants_run

from graphpass import optimize
from graphpass.backends.cpu import build, toolchain
from graphpass.backends.cpu.isa import AVX2, Feature

on_x64 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it chooses among x86-64's")
MATMUL = "g (uint8[n,64] x) => (y) { s = MatMulInteger (x, w) y = Cast <to = 1> (s) }"
TANH = parse("g (float[n] x) => (float[n] y) { t = Tanh (x) y = Neg (t) }")


@on_x64
def test_a_library_holds_avx512_and_avx2_unless_asked_otherwise(monkeypatch):
    assert optimize(TANH, "out.onnx", check=False).arch == toolchain.host_arch().name
    assert optimize(TANH, "out.onnx", arch="baseline", check=False).arch == "baseline"
    monkeypatch.delenv("GRAPHPASS_ARCH")
    assert optimize(TANH, "out.onnx", check=False).arch.startswith("avx512,avx2")


@on_x64
@pytest.mark.parametrize(
    ("arch", "dtype", "bits", "missing"),
    [
        ("avx512", "int8", 8, None),
        ("avx2", "int8", 8, "uint8 times int8 weights from -128 to 127 without VNNI or DOTPROD"),
        ("avx2", "uint8", 8, "uint8 weights from 0 to 255 without VNNI or DOTPROD"),
        ("avx2", "int8", 7, None),
        ("baseline", "int8", 7, "from -64 to 63 without AVX2 or DOTPROD"),
    ],
)
def test_which_integer_matmuls_are_taken(arch, dtype, bits, missing):
    model = parse(MATMUL, w=integers(dtype, 64, 64, bits=bits))
    result = optimize(model, "out.onnx", arch=arch, library=False, check=False)
    assert ("MatMulInteger" in result.ops_after) == bool(missing)
    reasons = [remark.reason for record in result.passes for remark in record.remarks]
    assert not missing or any(missing in reason for reason in reasons)


@on_x64
@pytest.mark.parametrize(
    ("arch", "image", "bits", "is_taken"),
    [
        ("avx512", "int8", 8, True),
        ("avx2", "int8", 8, False),
        ("avx2", "int8", 7, False),
        ("avx2", "uint8", 8, True),
    ],
)
def test_which_unsigned_filters_are_taken(arch, image, bits, is_taken):
    text = f"g ({image}[n,16,6,6] x) => (y) {{ s = ConvInteger (x, w) y = Cast <to = 1> (s) }}"
    filters = integers("int8", 8, 16, 1, 1, bits=bits).view("uint8") ^ 128
    result = optimize(parse(text, w=filters), "out.onnx", arch=arch, library=False, check=False)
    assert ("ConvInteger" not in result.ops_after) == is_taken


@pytest.mark.parametrize("hides_the_dot_product", [False, True])
def test_large_weights_give_what_onnxruntime_gives_here(monkeypatch, hides_the_dot_product):
    """The model has the group in any case, and the CPU that runs it decides on the kernel."""
    monkeypatch.delenv("GRAPHPASS_ARCH")
    has_it = bool({Feature.VNNI, Feature.DOTPROD} & toolchain.native_macros())
    if hides_the_dot_product:
        files, has_it = dict(build.c_files(build._CSRC)), False
        asked = b"gp_cpu_features()"
        assert asked in files["ort/entry.c"]
        hidden = b"(" + asked + b" & ~GP_BYTE_DOT)"
        files["ort/entry.c"] = files["ort/entry.c"].replace(asked, hidden)
        monkeypatch.setattr(build, "c_files", lambda folder: files)
    model = parse(MATMUL, w=integers("int8", 64, 64))
    result, feed = optimize(model, "out.onnx", check=False), {"x": integers("uint8", 5, 64)}
    assert "MatMulInteger" not in result.ops_after
    session = open_session("out.onnx", result.library)
    np.testing.assert_array_equal(session.run(None, feed), open_session(model).run(None, feed))
    assert variants_run(result.library) == ({"intmatmul"} if has_it else set())


def test_each_platform_gets_its_own_kernels_whatever_others_are_named(unoptimized, monkeypatch):
    monkeypatch.delenv("GRAPHPASS_ARCH")
    text = """g (float[n,64] x) => (y) {
        y = com.microsoft.MatMulNBits <K = 64, N = 16, block_size = 32, accuracy_level = 4>
            (x, w, s) }"""
    model = parse(text, w=integers("uint8", 16, 2, 16), s=normal(16, 2))
    assert not optimize(model, "arm.onnx", platform="linux-arm64", check=False).groups
    x64, arm = optimize(model, "out.onnx", platform="linux-x64,linux-arm64", check=False).libraries
    refusal = b"the operands of a MatMulNBits do not fit"
    assert refusal in x64.path.read_bytes() and refusal not in arm.path.read_bytes()


def test_the_gcc_for_arm_takes_the_dot_product(monkeypatch):
    if not (gcc := shutil.which("aarch64-linux-gnu-gcc")):
        pytest.skip("needs Debian's gcc-aarch64-linux-gnu")
    monkeypatch.setenv("CC", gcc)
    result = optimize(parse(MATMUL, w=integers("int8", 64, 64)), "out.onnx", check=False)
    assert result.arch == "baseline" and b"gp_run_intmatmul" in result.library.read_bytes()


@on_x64
def test_an_object_is_compiled_again_only_if_a_file_that_it_includes_changes(monkeypatch):
    def build_with_a_comment_in(name):
        files[name] += f"/* {Path.cwd()} */\n".encode()
        made.clear()
        optimize(TANH, "out.onnx", arch=AVX2.name, check=False)
        return len(made)

    def make(compiler, output, arguments):
        made.append(output)
        real_make(compiler, output, arguments)

    optimize(TANH, "out.onnx", arch=AVX2.name, check=False)
    files, made, real_make = dict(build.c_files(build._CSRC)), [], toolchain.Compiler.make
    monkeypatch.setattr(build, "c_files", lambda folder: files)
    monkeypatch.setattr(toolchain.Compiler, "make", make)
    assert build_with_a_comment_in("conv/conv.h") == 0
    assert build_with_a_comment_in("ort/entry.c") == 2  # The entry point, and then the library.
