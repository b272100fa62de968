"""No name from a model or a file prints as a command to a CI runner."""

import json
import re
from pathlib import Path

import onnx
import pytest
from helpers import parse, run_cli
from helpers import run_in_process as run

from graphpass.formats.text.parse import parse_text

NAME = " ::error::a ###[error]b ##vso[task.x]c ##teamcity[d] " + ":" * 90 + "\n::warning::e"
FILE = "::notice::##[group].onnx"


def commands_in(done):
    lines = re.sub(r"\x1b\[[\d;]*m", "", f"{done.out}\n{done.err}").splitlines()
    return [line for line in lines if re.search(r"^\s*::|##(vso|teamcity|)\[", line)]


@pytest.fixture(autouse=True)
def models():
    for path, op in (("other.onnx", "Neg"), (FILE, "Tanh")):
        model = parse(f"g (float[n] x) => (float[n] y) {{ y = {op} (x) }}")
        graph, node = model.graph, model.graph.node[0]
        graph.output[0].name = node.output[0] = node.name = node.doc_string = NAME
        graph.input[0].type.tensor_type.shape.dim[0].dim_param = NAME
        onnx.save(model, path)


@pytest.mark.parametrize(
    "words",
    [
        ["check", FILE, "other.onnx", "--layers"],
        *(["check", FILE, "other.onnx", flag, "-"] for flag in ("--json", "--junit", "--markdown")),
        ["check", FILE, f"missing\n{FILE}", "--debug"],
        ["check", FILE, FILE, f"extra\n{FILE}"],
        ["optimize", FILE, "--no-check", "--no-library", "--remarks"],
        ["bench", FILE, "--seconds", "0"],
        ["dump", FILE, "--passes"],
        ["dump", FILE, "--dot", "-"],
    ],
)
@pytest.mark.parametrize("wraps", [False, True])
def test_no_line_is_a_command(words, wraps, monkeypatch):
    if wraps:
        monkeypatch.setenv("FORCE_COLOR", "1")
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("COLUMNS", "70")
    done = run(*words)
    assert done.returncode != 3 and (done.out or done.err) and not commands_in(done)


def test_what_a_library_logs_is_no_command():
    model = onnx.load(FILE)
    model.graph.node[0].input[0] = f"{NAME} undefined"
    onnx.save(model, "broken.onnx")
    done = run_cli("dump", "broken.onnx")
    assert done.returncode == 2 and not commands_in(done)


def test_escaped_names_read_back():
    printed = run("dump", FILE)
    assert not commands_in(printed) and parse_text(printed.out, "").graph.output[0].name == NAME
    whole = run("optimize", FILE, "-o", "-", "--no-check", "--passes", "")
    assert not commands_in(whole) and parse_text(whole.out, "").graph.node[0].doc_string == NAME
    run("check", FILE, "other.onnx", "--json", "r.json")
    assert json.loads(Path("r.json").read_text())["runs"][0]["outputs"][0]["name"] == NAME
