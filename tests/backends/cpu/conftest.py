import os
import shlex

import pytest
from kernel_cases import Kernels

from graphpass.backends.cpu import toolchain


def runnable_arches():
    best = toolchain.best_arch(toolchain.find_compiler().host_macros())
    names = list(toolchain.ARCHES)
    return names[names.index(best.name) :]


ARCHES = runnable_arches()
# Without AVX-512 at hand, its tiling still runs, on vectors that the compiler makes of narrow ones.
EMULATED = [] if "avx512" in ARCHES else ["sixteen-lanes"]
CHOSEN = os.environ.get("GRAPHPASS_TEST_ARCHES", "").split() or ARCHES + EMULATED


@pytest.fixture(params=CHOSEN)
def build(request, monkeypatch):
    """Builds a model's kernels, for each instruction set in turn."""
    arch = request.param
    if arch == "sixteen-lanes":
        compiler = shlex.join(toolchain.find_compiler().command)
        monkeypatch.setenv("CC", f"{compiler} -DGP_LANES=16")
        arch = "baseline"
    return lambda model, **options: Kernels(model, arch, **options)
