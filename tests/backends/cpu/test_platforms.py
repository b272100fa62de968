"""Cross-built libraries. `tools/emulate.py` runs those for Windows and Arm."""

import re
import struct
import sys
from pathlib import Path

import pytest
from helpers import normal, parse
from helpers import run_in_process as run
from kernel_runs import kernels_run

import graphpass
from graphpass.backends.cpu.platforms import PLATFORMS, host_platform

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


def test_each_platform_gets_a_library_and_the_session_finds_its_own():
    assert HEADERS.keys() == PLATFORMS.keys()
    graphpass.optimize(MODEL, "out.onnx", check=False)
    result = graphpass.optimize(MODEL, "out.onnx", platform=list(PLATFORMS), measure=False)
    assert not Path("out.so").exists()
    for library, (name, (magic, offset, processor)) in zip(
        result.libraries, HEADERS.items(), strict=True
    ):
        code = library.path.read_bytes()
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


def test_the_report_says_what_was_only_built():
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
