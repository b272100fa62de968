"""Runs cross-built kernels in another platform's onnxruntime, under wine or qemu-user.

    python tools/emulate.py windows-x64
    python tools/emulate.py linux-arm64
    python tools/emulate.py linux-arm64 --pytest tests/backends/cpu/test_quantized.py

It optimizes a folder with the cases of every kernel family here, and holds each against its
original there. With --pytest it runs tests there instead. FOLDER/python starts that Python.

It needs an x86-64 Linux with micromamba and ziglang, and wine or qemu-aarch64. For Arm it takes
the C library and the tests' compiler from Debian's gcc-aarch64-linux-gnu. The emulated CPU is
$QEMU_CPU, by default neoverse-n1, which has the dot product. cortex-a72 does not.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import graphpass

ROOT = Path(__file__).absolute().parents[1]
MAX_ERROR = 1e-4
PYTHON = "3.11"
"""Later ones ask Windows about itself in a way that wine 8 cannot answer."""

_PIP = (sys.executable, "-m", "pip", "install", "--quiet")
_PACKAGES = "charset-normalizer click lazy-loader numpy onnx onnx-ir onnxruntime rich".split()
_WINE_OVERRIDES = "ucrtbase,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1=n,b"
# onnxruntime reads this file, and qemu-user would show it the host's.
_CPUINFO = "processor\t: {}\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU part\t: 0xd03\n\n"
# A cross-compiler cannot ask the CPU for its features, so this one is told which is emulated.
_ARM_COMPILER = """#!/bin/sh
for argument; do
  [ "$argument" = -march=native ] && argument="-mcpu=$QEMU_CPU"
  shift && set -- "$@" "$argument"
done
exec aarch64-linux-gnu-gcc "$@"
"""


def install(prefix: Path, subdir: str, site: str, tags: list[str], extra: list[str]) -> None:
    conda = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge"]
    subprocess.run([*conda, "--platform", subdir, f"python={PYTHON}"], check=True)
    pinned = [f"{name}=={importlib.metadata.version(name)}" for name in _PACKAGES]
    pip = [*_PIP, "--only-binary", ":all:"]
    pip += ["--python-version", PYTHON, *(f"--platform={tag}" for tag in tags)]
    subprocess.run(
        [*pip, "--target", str(prefix / site), *pinned, "pytest-xdist", *extra], check=True
    )


def windows_python(prefix: Path) -> str:
    """Later versions of safetensors call a function that wine 8 lacks."""
    extra = ["safetensors==0.4.2", "colorama", "ziglang"]
    install(prefix, "win-64", "Lib/site-packages", ["win_amd64"], extra)
    wine = [
        f"WINEPREFIX={prefix / 'wine'}",
        "WINEDEBUG=-all",
        f"WINEDLLOVERRIDES={_WINE_OVERRIDES}",
    ]
    return f'exec env {shlex.join([*wine, "wine", str(prefix / "python.exe")])} "$@"'


def arm_python(prefix: Path) -> str:
    tags = [f"manylinux_2_{minor}_aarch64" for minor in range(17, 35)]
    site = f"lib/python{PYTHON}/site-packages"
    install(prefix, "linux-aarch64", site, [*tags, "manylinux2014_aarch64"], ["safetensors"])
    root = prefix / "root"
    shutil.copytree("/usr/aarch64-linux-gnu/lib", root / "lib")
    (root / "proc").mkdir()
    (root / "proc/cpuinfo").write_text("".join(map(_CPUINFO.format, range(os.cpu_count() or 1))))
    (compiler := prefix / "cc").write_text(_ARM_COMPILER)
    compiler.chmod(0o755)
    exports = f"export QEMU_CPU=${{QEMU_CPU:-neoverse-n1}} CC=${{CC:-{shlex.quote(str(compiler))}}}"
    # With this script as sys.executable, the processes that Python starts are emulated too.
    qemu = ["env", f"PYTHONHOME={prefix}", "qemu-aarch64", "-L", str(root)]
    python = shlex.quote(str(prefix / "bin/python"))
    return f'{exports}\nexec {shlex.join(qemu)} -0 "$0" {python} "$@"'


def write_cases(folder: Path) -> None:
    sys.path.insert(0, str(ROOT / "benchmarks"))
    from family_cases import cases_of

    from graphpass.backends.cpu.families.table import FAMILIES

    folder.mkdir()
    for family in FAMILIES:
        for index, case in enumerate(cases_of(family)):
            if not case.options:
                onnx.save(case.model(), folder / f"{family}-{index}.onnx")
                np.savez(folder / f"{family}-{index}.npz", allow_pickle=False, **case.feed())


def compare(originals: Path, optimized: Path) -> int:
    """This half runs on the other platform."""
    ort.set_default_logger_severity(3)
    options = graphpass.session_options(optimized, trust_library=True, require_kernels=True)
    errors = []
    for path in sorted(originals.glob("*.onnx")):
        if not onnx.load(optimized / path.name).functions:
            continue
        feed = dict(np.load(path.with_suffix(".npz")))
        expected = ort.InferenceSession(path).run(None, feed)[0]
        result = ort.InferenceSession(optimized / path.name, options).run(None, feed)[0]
        errors.append(np.abs(result - expected).max() / np.abs(expected).max())
        print(f"{path.stem:20}{errors[-1]:.1e}", flush=True)
    wrong = sum(not error <= MAX_ERROR for error in errors)
    print(f"onnxruntime {ort.__version__}: {wrong} of {len(errors)} models are wrong")
    return int(wrong > 0 or not errors)


def run_there(command: list[str | Path], folder: Path) -> int:
    """Under wine, Python starts only if its standard streams are pipes."""
    done = subprocess.run(
        command, cwd=folder, input="", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print(done.stdout, end="")
    return done.returncode


def main() -> int:
    setups = {"windows-x64": windows_python, "linux-arm64": arm_python}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("platform", choices=setups)
    parser.add_argument("--folder", type=Path, help="default: build/PLATFORM")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--pytest", nargs=argparse.REMAINDER, help="pass the rest to pytest")
    arguments = parser.parse_args()
    if arguments.inside:
        return compare(Path("cases"), Path("optimized"))

    folder = (arguments.folder or ROOT / "build" / arguments.platform).absolute()
    if not (python := folder / "python").exists():
        command = setups[arguments.platform](folder / "prefix")
        search = f"PYTHONSAFEPATH=1 PYTHONPATH={shlex.quote(str(folder / 'package'))}"
        python.write_text(f"#!/bin/sh\nexport {search}\n{command}\n")
        python.chmod(0o755)
    for name in ("package", "cases", "optimized"):
        shutil.rmtree(folder / name, ignore_errors=True)
    subprocess.run([*_PIP, "--no-deps", "--target", str(folder / "package"), str(ROOT)], check=True)
    if arguments.pytest is not None:
        return run_there([python, "-m", "pytest", *arguments.pytest], ROOT)
    write_cases(folder / "cases")
    graphpass.optimize_folder(
        folder / "cases", folder / "optimized", platform=arguments.platform, check=False
    )
    return run_there([python, __file__, arguments.platform, "--inside"], folder)


if __name__ == "__main__":
    sys.exit(main())
