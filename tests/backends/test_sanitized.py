"""The tests that build kernels run again under AddressSanitizer."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

from graphpass.backends.cpu.toolchain import host_arch

HERE = Path(__file__).parent
TAKES_BUILD = re.compile(r"^def test_\w+\(\s*build\b", re.MULTILINE)
USING_KERNELS = [p for p in sorted(HERE.glob("*/test_*.py")) if TAKES_BUILD.search(p.read_text())]
# Under -O2 and with inline checks, the unrolled kernels take far longer to compile.
COMPILER = """unset LD_PRELOAD
exec gcc -fsanitize=address --param=asan-instrumentation-with-call-threshold=0 "$@" -O1"""


def gcc_library(name):
    found = subprocess.run(["gcc", f"-print-file-name={name}"], capture_output=True, text=True)
    return found.stdout.strip()


@pytest.fixture
def run_sanitized():
    if not shutil.which("gcc") or not Path(gcc_library("libasan.so")).is_absolute():
        pytest.skip("needs gcc with its AddressSanitizer")
    env = os.environ | {
        "CC": shlex.join(["sh", "-c", COMPILER, "gcc"]),
        "LD_PRELOAD": f"{gcc_library('libasan.so')} {gcc_library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
        "GRAPHPASS_TEST_ARCHES": os.environ.get("GRAPHPASS_TEST_ARCHES") or host_arch().name,
        "GRAPHPASS_TEST_CACHE": os.environ["GRAPHPASS_CACHE_DIR"],
    }
    env.pop("PYTEST_XDIST_WORKER", None)
    return lambda *command: subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("selection", ["test_case", "not test_case"])
def test_no_access_is_out_of_bounds(run_sanitized, selection, backend):
    paths = [path for path in USING_KERNELS if path.parent.name == backend]
    assert paths
    options = ["-xqs", "--basetemp=inner", "-k", selection]
    done = run_sanitized(sys.executable, "-m", "pytest", *options, *paths)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:4000]


def test_an_overrun_from_one_buffer_into_the_next_is_caught(run_sanitized):
    Path("overrun.c").write_text("""
        #include "loops/workspace.h"
        int main(int count, char **arguments) {
          float *first, *second;
          gp_buffer buffers[] = {{&first, 17}, {&second, 16}};
          gp_workspace workspace;
          gp_workspace_open(&workspace, buffers, 2);
          first[atoi(arguments[1])] = 1;
          gp_workspace_close(&workspace);
        }""")
    headers = ROOT / "graphpass/backends/cpu/csrc"
    subprocess.run(["gcc", "-fsanitize=address", f"-I{headers}", "overrun.c"], check=True)
    assert run_sanitized("./a.out", "16").returncode == 0
    assert "use-after-poison" in run_sanitized("./a.out", "17").stderr
