import os

import pytest
from kernel_cases import Kernels

from graphpass.backends.cpu import isa, toolchain
from graphpass.backends.cpu.build import _FLAGS


def runnable_arches():
    names = list(isa.ARCHES)
    return names[names.index(toolchain.host_arch().name) :]


ARCHES = runnable_arches()
# Without AVX-512 at hand, its tiling still runs, on vectors that the compiler makes of narrow ones.
EMULATED = [] if "avx512" in ARCHES else ["sixteen-lanes"]
STAND_INS = {"four-lanes": 4, "sixteen-lanes": 16}
CHOSEN = os.environ.get("GRAPHPASS_TEST_ARCHES", "").split()


def pytest_generate_tests(metafunc):
    """Compiling for every instruction set takes minutes, so all but the best count as slow."""
    if "build" not in metafunc.fixturenames:
        return
    best, *others = ARCHES + EMULATED
    if not metafunc.definition.get_closest_marker("every_arch"):
        others = [pytest.param(arch, marks=pytest.mark.slow) for arch in others]
    elif "baseline" in others:
        others.remove("baseline")
        others += [pytest.param(a, marks=pytest.mark.slow) for a in ("four-lanes", "baseline")]
    metafunc.parametrize("build", CHOSEN or [best, *others], indirect=True)


def grant(monkeypatch, arch, feature):
    """Have the instruction set register the kernels that need a feature, whatever the CPU has."""
    monkeypatch.setitem(vars(arch), "features", (*arch.features, feature))
    monkeypatch.setattr("graphpass.backends.cpu.build.c_features", lambda features: "0")


@pytest.fixture
def build(request, monkeypatch):
    """Builds a model's kernels, for each instruction set in turn."""
    arch = request.param
    if arch in STAND_INS:  # No user gets this code, and -O2 would take three times as long.
        monkeypatch.setattr("graphpass.backends.cpu.build._FLAGS", (*_FLAGS, "-Og"))
        monkeypatch.setenv("CC", f"{os.environ['CC']} -DGP_LANES={STAND_INS[arch]}")
        arch = "baseline"
    if cache := os.environ.get("GRAPHPASS_TEST_CACHE"):  # the sanitized runs share one
        monkeypatch.setenv("GRAPHPASS_CACHE_DIR", cache)
    # x86-64 leaves some kernels out where they would not pay, but their C has to be right there.
    grant(monkeypatch, isa.BASELINE, isa.Feature.AVX2)
    if request.node.get_closest_marker("any_width"):
        for each in isa.ARCHES.values():
            grant(monkeypatch, each, isa.Feature.VNNI)
    return lambda model, **options: Kernels(model, arch, **options)
