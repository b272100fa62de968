"""What a release offered and wrote. These files are never made again, and hold for ever."""

import io
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import onnx
import pytest
import surface
from helpers import ROOT, SAMPLES, assert_same, normal, op_counts, open_session
from helpers import run_in_process as run

import graphpass

RELEASED = ROOT / "tests" / "data" / "released"
RELEASES = ["4f79bd6", "93d2327"]


def test_nothing_public_was_removed_or_changed():
    released = (RELEASED / "surface-1.txt").read_text().splitlines()
    assert len(released) > 900
    assert sorted(set(released) - set(surface.facts())) == []


@pytest.mark.parametrize("name", ["model-1.onnxtxt", "optimized-1.onnx"])
@pytest.mark.parametrize("golden", ["golden-1.npz", "golden-3.npz"])
def test_models_match_their_golden_outputs_and_optimize_again(name, golden):
    graphpass.optimize(RELEASED / name, "out.onnx", check=False)
    assert graphpass.check("out.onnx", golden=RELEASED / golden).passed
    assert graphpass.check(RELEASED / name, golden=RELEASED / golden, library=False).passed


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


def test_a_dump_a_capture_and_the_golden_outputs_of_a_folder():
    folder = RELEASED / "layered-1"
    assert graphpass.check(folder, golden=RELEASED / "golden-4.npz").passed
    assert graphpass.check(folder / "m.onnxtxt", expected=RELEASED / "capture-1.npz").passed
    text = next(graphpass.dump(folder / "m.onnxtxt")).text()
    assert "# layer: scale" in text and "needs a patch" in text


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_model_of_a_release_runs_with_its_library(release):
    """The release itself builds both, so that the repository holds no native code."""
    command = ["git", "-C", ROOT, "archive", release, "graphpass"]
    archive = subprocess.run(command, capture_output=True).stdout if shutil.which("git") else b""
    if not archive:
        pytest.skip("this checkout lacks the history")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall("release", filter="data")
    model = SAMPLES / "mlp.onnx"
    script = (
        "import sys, graphpass; graphpass.optimize(sys.argv[1], '../old.onnx', check=False); "
        "print(graphpass.__file__)"
    )
    origin = subprocess.check_output([sys.executable, "-c", script, model], cwd="release")
    assert Path(origin.decode().strip()).samefile("release/graphpass/__init__.py")

    report = graphpass.check(model, "old.onnx")
    assert report.passed and any(run.library for run in report.runs)
    feed = {"x": normal(5, 64)}
    assert_same(graphpass.session("old.onnx").run(None, feed), open_session(model).run(None, feed))
    _, with_library = graphpass.bench(["old.onnx"], inputs=feed, seconds=0)
    kernels = {function.name for function in onnx.load("old.onnx").functions}
    assert kernels and kernels <= {op.op_type for op in with_library.ops}
