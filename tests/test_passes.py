"""Runs the cases in tests/passes and tests/backends.

A case is ONNX text. `# RUN:` gives the pipeline, and FileCheck lines say what `dump` must then
print. Every case is also run through onnxruntime, before and after.
"""

import subprocess
import sys
from pathlib import Path

import pytest

import graphpass

HEADER = '<ir_version: 10, opset_import: ["": 20, "local": 1]>\n'


def cases():
    folders = [Path(__file__).parent / name for name in ("passes", "backends")]
    for path in sorted(path for folder in folders for path in folder.rglob("*.onnxtxt")):
        preamble, *sections = path.read_text().split("\n# ---- ")
        for section in sections:
            title, _, text = section.partition("\n")
            yield pytest.param(preamble, text, id=f"{path.stem}: {title}")


@pytest.mark.parametrize(("preamble", "text"), list(cases()))
def test_case(preamble, text):
    lines = [*preamble.splitlines(), *text.splitlines()]
    passes = [line.removeprefix("# RUN:") for line in lines if line.startswith("# RUN:")][-1]
    Path("case.onnxtxt").write_text(text if "<ir_version" in text else HEADER + text)

    printed = [stage.text() for stage in graphpass.dump("case.onnxtxt", passes=passes)][-1]
    command = [sys.executable, "-m", "filecheck", "case.onnxtxt"]
    done = subprocess.run(command, input=printed, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stderr}{done.stdout}\n{printed}"
    assert graphpass.optimize("case.onnxtxt", passes=passes, measure=False).check.passed
