import sys

import cuda_host
import pytest
from kernel_cases import Kernels


@pytest.fixture
def on_host(monkeypatch):
    """Libraries for the target cuda get kernels that the bridge can run on this machine."""
    if sys.platform != "linux":
        pytest.skip("the stand-in for the driver needs Linux")
    cuda_host.install(monkeypatch)
    return cuda_host.bridge()


@pytest.fixture
def build(on_host):
    """Builds a model's kernels, to be run through their CUDA half."""
    return lambda model, **options: Kernels(model, "baseline", on_host, target="cuda", **options)
