"""The script behind action.yml, run as the runner would."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from helpers import ROOT, parse
from warm_python import python


@pytest.mark.parametrize(
    ("candidate", "args", "status", "verdict"),
    [
        ("-the same; $(touch x).onnx", "--junit 'a b.xml'", 0, "match"),
        ("other.onnx", "", 1, "mismatch"),
        ("missing\n::error::x", "", 2, "error"),
        ("other.onnx", "--rtol '1", 2, "error"),
    ],
)
def test_the_action_writes_a_summary_and_a_verdict(candidate, args, status, verdict):
    for name, op in {"a": "Tanh", "-the same; $(touch x)": "Tanh", "other": "Sin"}.items():
        onnx.save(parse(f"g (float[n,4] x) => (y) {{ y = {op} (x) }}"), f"{name}.onnx")
    given = {
        "GRAPHPASS_REFERENCE": "a.onnx",
        "GRAPHPASS_CANDIDATE": candidate,
        "GRAPHPASS_ARGS": args,
    }
    assert all(name in (ROOT / "action.yml").read_text() for name in given)
    environment = os.environ | given | {"GITHUB_STEP_SUMMARY": "summary", "GITHUB_OUTPUT": "output"}
    command = [python(), ROOT / "tools" / "action.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == status and not done.stderr
    assert Path("output").read_text() == f"verdict={verdict}\n"
    assert Path("summary").read_text().startswith(f"## graphpass check: {verdict}\n")
    assert Path("a b.xml").exists() == (status == 0) and not Path("x").exists()
    first, *_, last = done.stdout.splitlines()
    assert last == f"::{first.removeprefix('::stop-commands::')}::"


def run_action(interpreter, **variables):
    onnx.save(parse("g (float[3] x) => (y) { y = Tanh (x) }"), "m.onnx")
    models = {"GRAPHPASS_REFERENCE": "m.onnx", "GRAPHPASS_CANDIDATE": "m.onnx"}
    command = [interpreter, ROOT / "tools" / "action.py"]
    return subprocess.run(command, env=os.environ | models | variables).returncode


@pytest.mark.parametrize(
    ("system", "args", "name"),
    [("Windows", r'--junit "a\\b #\"', "a\\\\b #\\"), ("Linux", r"--junit a\ b#", "a b#")],
)
def test_a_backslash_escapes_except_on_windows(system, args, name):
    assert run_action(python(), RUNNER_OS=system, GRAPHPASS_ARGS=args) == 0 and Path(name).exists()


def test_nothing_is_imported_from_the_workspace():
    for name in ("graphpass", "numpy", "onnxruntime", "queue"):
        Path(f"{name}.py").write_text("raise SystemExit(9)")
    assert run_action(sys.executable) == 0
