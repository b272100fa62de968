"""Runs the other kernel tests again, under AddressSanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from graphpass.backends.cpu.toolchain import host_arch


def gcc_library(name):
    found = subprocess.run(["gcc", f"-print-file-name={name}"], capture_output=True, text=True)
    return found.stdout.strip()


def test_no_access_is_out_of_bounds():
    if not shutil.which("gcc") or not Path(gcc_library("libasan.so")).is_absolute():
        pytest.skip("needs gcc with its AddressSanitizer")
    env = os.environ | {
        "CC": "gcc -fsanitize=address",
        "LD_PRELOAD": f"{gcc_library('libasan.so')} {gcc_library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
        "GRAPHPASS_TEST_ARCHES": os.environ.get("GRAPHPASS_TEST_ARCHES") or host_arch().name,
    }
    env.pop("PYTEST_XDIST_WORKER", None)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-xqs",
        Path(__file__).parent,
        f"--ignore={__file__}",
    ]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:4000]
