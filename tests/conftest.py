import ctypes
import functools
import gc
import importlib.metadata
import os
import platform
import shlex
import sys
import tempfile

import even_clock
import pytest
from precompiled import QuickZig, use_precompiled_intrinsics

from graphpass.backends.cpu import build, toolchain

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["GRAPHPASS_ARCH"] = "native"  # The default would compile each kernel twice.
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its threads spin in each process that a test starts.


def pytest_configure():
    """glibc gives freed arrays back to the system, and the next ones then fault in each page."""
    if platform.libc_ver()[0] == "glibc":
        sizes = {"TRIM_THRESHOLD": 2**27, "TOP_PAD": 2**22, "MMAP_THRESHOLD": 2**25}
        for number, (name, size) in enumerate(sizes.items(), 1):
            ctypes.CDLL(None).mallopt(-number, size)
            os.environ[f"MALLOC_{name}_"] = str(size)


def pytest_collection_finish():
    """Each full collection would walk over all the modules and tests again."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def remembered_entry_points():
    """Every pipeline looks for installed passes, which reads a file of each package."""
    look_up = importlib.metadata.entry_points
    remembered = functools.cache(lambda path, **query: look_up(**query))
    importlib.metadata.entry_points = lambda **query: remembered(tuple(sys.path), **query)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache of libraries."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["GRAPHPASS_CACHE_DIR"] = str(shared / "cache")
    if "CC" not in os.environ:
        use_precompiled_intrinsics(tmp_path_factory.mktemp("header"), shared)


@pytest.fixture(scope="session", autouse=True)
def private_temporary_files(tmp_path_factory):
    """Each failed check leaves its inputs there."""
    tempfile.tempdir = str(tmp_path_factory.mktemp("temporary"))


@pytest.fixture(scope="session", autouse=True)
def tracing_compiler(private_cache):
    """Any library can tell which variants have run, so that all share their hand-written C."""
    os.environ["CC"] = shlex.join([*toolchain.find_compiler().command, "-DGP_TRACING"])


@pytest.fixture
def untraced(monkeypatch):
    monkeypatch.setenv("CC", os.environ["CC"].replace(" -DGP_TRACING", ""))


@pytest.fixture(autouse=True)
def no_timing_decides(monkeypatch):
    """The guard finds no kernel slow, whatever else the machine is doing."""
    monkeypatch.setattr("graphpass.driver.speed.time_in_turn", even_clock.time_in_turn)


@pytest.fixture
def unoptimized(monkeypatch):
    """The libraries for named platforms are compiled at -O0."""
    monkeypatch.setattr(build, "cross_compiler", QuickZig.for_platform)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()  # ends the search for a config file
    monkeypatch.chdir(tmp_path)
