"""Files that a release has written. They are never made again, and have to open for ever."""

from pathlib import Path

import onnx
import pytest
from helpers import op_counts
from helpers import run_in_process as run

import graphpass

RELEASED = Path(__file__).parent / "data" / "released"


@pytest.mark.parametrize("name", ["model-1.onnxtxt", "optimized-1.onnx"])
def test_models_match_their_golden_outputs_and_optimize_again(name):
    graphpass.optimize(RELEASED / name, "out.onnx", check=False)
    for model in (RELEASED / name, "out.onnx"):
        assert graphpass.check(model, golden=RELEASED / "golden-1.npz").passed


def test_configuration_and_patches():
    done = run(
        "optimize",
        RELEASED / "model-1.onnxtxt",
        "-o",
        "out.onnx",
        "--config",
        RELEASED / "config-1.toml",
    )
    assert done.returncode == 0 and op_counts()["MatMul"] == 0
    assert onnx.load("out.onnx").graph.node[0].doc_string == "needs a patch"
