import os
import shlex

import pytest
from kernel_cases import Kernels

from graphpass.backends.cpu import toolchain
from graphpass.backends.cpu.backend import CpuBackend
from graphpass.backends.cpu.families import integer


def runnable_arches():
    best = toolchain.best_arch(toolchain.find_compiler().host_macros())
    names = list(toolchain.ARCHES)
    return names[names.index(best.name) :]


ARCHES = runnable_arches()
# Without AVX-512 at hand, its tiling still runs, on vectors that the compiler makes of narrow ones.
EMULATED = [] if "avx512" in ARCHES else ["sixteen-lanes"]
CHOSEN = os.environ.get("GRAPHPASS_TEST_ARCHES", "").split()


def pytest_generate_tests(metafunc):
    """Compiling for every instruction set takes minutes, so all but the best count as slow."""
    if "build" not in metafunc.fixturenames:
        return
    best, *others = ARCHES + EMULATED
    if not metafunc.definition.get_closest_marker("every_arch"):
        others = [pytest.param(arch, marks=pytest.mark.slow) for arch in others]
    metafunc.parametrize("build", CHOSEN or [best, *others], indirect=True)


@pytest.fixture
def build(request, monkeypatch):
    """Builds a model's kernels, for each instruction set in turn."""
    arch, command = request.param, [*toolchain.find_compiler().command, "-DGP_TRACING"]
    if arch == "sixteen-lanes":
        arch, command = "baseline", [*command, "-DGP_LANES=16"]
    monkeypatch.setenv("CC", shlex.join(command))
    if cache := os.environ.get("GRAPHPASS_TEST_CACHE"):  # the sanitized runs share one
        monkeypatch.setenv("GRAPHPASS_CACHE_DIR", cache)
    # Some families are left to onnxruntime on narrow vectors, but have to be right on them.
    if request.node.get_closest_marker("any_width"):
        monkeypatch.setattr(CpuBackend, "lanes", 16)
        monkeypatch.setattr(integer, "_has_vnni", lambda: True)
    return lambda model, **options: Kernels(model, arch, **options)
