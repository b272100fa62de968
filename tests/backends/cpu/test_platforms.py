"""Cross-built libraries. `tools/emulate.py` runs those for Windows and Arm."""

import re
import struct
import sys
from pathlib import Path

import pytest
from helpers import normal, parse
from helpers import run_in_process as run
from kernel_runs import kernels_run
from precompiled import QuickZig

import graphpass
from graphpass.backends.cpu.families.table import FAMILIES
from graphpass.backends.cpu.isa import AVX2
from graphpass.libraries.platforms import PLATFORMS, host_platform

MODEL = parse("g (float[n,64] x) => (float[n,64] y) { a = Tanh (x) b = Mul (a, x) y = Sub (b, a) }")
HEADERS = {
    "linux-x64": (b"\x7fELF", 18, 62),
    "linux-arm64": (b"\x7fELF", 18, 183),
    "linux-musl-x64": (b"\x7fELF", 18, 62),
    "macos-arm64": (b"\xcf\xfa\xed\xfe", 4, 12),
    "macos-x64": (b"\xcf\xfa\xed\xfe", 4, 7),
    "windows-x64": (b"MZ", 124, 0x8664),
}
"""Each is how the file starts, where it names its processor, and by which number."""


# zig compiles a whole C runtime before it first links for Windows.
@pytest.mark.parametrize("with_windows", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_platform_gets_a_library_and_the_session_finds_its_own(
    with_windows, monkeypatch, request
):
    monkeypatch.delenv("GRAPHPASS_ARCH")
    assert HEADERS.keys() == PLATFORMS.keys()
    names = [name for name in PLATFORMS if with_windows or name != "windows-x64"]
    graphpass.optimize(MODEL, "out.onnx", check=False)
    if not with_windows:
        request.getfixturevalue("unoptimized")
    result = graphpass.optimize(MODEL, "out.onnx", platform=names, measure=False)
    assert not Path("out.so").exists()
    for library, name in zip(result.libraries, names, strict=True):
        code, (magic, offset, processor) = library.path.read_bytes(), HEADERS[name]
        assert library.path.stem == f"out.{name}" and code.startswith(magic)
        assert struct.unpack_from("<H", code, offset) == (processor,)
        # Mach-O's other symbols start with an underscore, and the rest are stripped of theirs.
        assert re.search(b"(?<!_)RegisterCustomOps\0", code)
        assert not re.search(b"(?<!_)gp_compute\0", code)
        assert library.arch == ("baseline" if "arm" in name else "avx512,avx2")
        assert library.was_run == (name == host_platform().name)
    assert kernels_run("out.onnx", graphpass.session_options("out.onnx"), {"x": normal(3, 64)})

    graphpass.optimize(MODEL, "out.onnx", check=False)
    assert sorted(path.name for path in Path().glob("out.*")) == ["out.onnx", "out.so"]


def test_every_family_compiles_for_windows():
    csrc = Path(graphpass.__file__).parent / "backends/cpu/csrc"
    compiler = QuickZig.for_platform(PLATFORMS["windows-x64"])
    flags = [*AVX2.flags, "-Werror=implicit-function-declaration", f"-I{csrc}", "-c"]
    sources = {name for family in FAMILIES.values() for name in family.sources}
    for name in sorted(sources):
        compiler.make(Path("unit.o").absolute(), [*flags, str(csrc / name)])
        assert Path("unit.o").read_bytes().startswith(struct.pack("<H", 0x8664))


def test_the_report_says_what_was_only_built(unoptimized):
    Path("in.onnx").write_bytes(MODEL.SerializeToString())
    done = run("optimize", "in.onnx", "--platform", "macos-arm64")
    assert done.returncode == 0 and "only built, and not run" in " ".join(done.out.split())


def test_a_platform_is_refused_before_the_work(monkeypatch):
    with pytest.raises(graphpass.InputError, match="windows-x64"):
        graphpass.optimize(MODEL, "out.onnx", platform="windows-64")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(graphpass.InputError, match="pip install ziglang"):
        graphpass.optimize(MODEL, "out.onnx", platform="windows-x64")
    assert not Path("out.onnx").exists()
