import os
import pty
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import SAMPLES, run_cli
from helpers import run_in_process as run
from warm_python import python

import graphpass
from graphpass.pipeline.registry import PASSES

CELL = SAMPLES / "lstm_cell.onnxtxt"


def test_the_list_of_passes():
    pipeline, others = run("dump", "--passes").out.split("Other passes")
    order = [
        pipeline.index(f"  {name} ") for name in ("decompose", "batchmm", "fuse", "insert-expands")
    ]
    assert order == sorted(order) and "min_side=" in pipeline
    assert all(f"  {name} " in pipeline + others for name in PASSES)


def test_types_are_shown_and_weights_are_not():
    text = run("dump", SAMPLES / "mlp.onnx").out
    assert "active = Relu (wide)  # float[batch,128]" in text and 'w1 = ["location": ' in text
    assert len(text) < 2000 and "\x1b" not in text


@pytest.mark.parametrize("arguments", [[CELL, "--passes"], ["--passes", CELL]])
def test_only_the_passes_that_change_something(arguments):
    text = run("dump", *arguments).out
    assert "after decompose" in text and "after fuse" in text and "after pack-conv" not in text


def test_diff():
    lines = run("dump", CELL, "--passes", "decompose", "--diff").out.splitlines()
    assert any(line.startswith("-  from_x = Gemm") for line in lines)
    assert not any("Tanh" in line for line in lines)


def test_each_numbered_file_is_the_same_model():
    assert run("dump", CELL, "--folder", "stages").returncode == 0
    files = sorted(Path("stages").glob("[!.]*"))
    assert files[0].name == "00-input.onnxtxt" and files[-2].name.endswith("-lower.onnxtxt")
    assert all(graphpass.check(CELL, path, library=False).passed for path in files)


def test_c_and_pictures():
    assert "gp_sigmoid_f32" in run("dump", CELL, "--c", "-").out
    assert "subgraph cluster" in run("dump", CELL, "--passes", "--dot", "-").out
    done = run("dump", CELL, "--passes", "--svg", "-")
    assert "<svg" in done.out if shutil.which("dot") else "Graphviz" in done.err


def test_remarks_say_why_not():
    text = run("dump", SAMPLES / "transformer_block.onnx", "--remarks").out
    assert "batchmm: MatMul" in text and "these 3 matmuls stay apart" in text
    text = run("dump", SAMPLES / "mlp.onnx", "--remarks").out
    assert "pack-matmul: MatMul" in text and "too small to gain from a kernel" in text


def test_through_pipes():
    first = run_cli("optimize", "-", "--no-check", stdin=(SAMPLES / "mlp.onnx").read_bytes())
    assert first.out.startswith("<ir_version") and "total" in first.err
    command = ["check", SAMPLES / "mlp.onnx", "-", "--no-library"]
    assert run_cli(*command, stdin=first.stdout).returncode == 0


def test_a_closed_pipe_is_quiet():
    command = [python(), "-m", "graphpass", "dump", SAMPLES / "lstm.onnx", "--passes"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_colour_on_a_terminal(no_colour):
    ours, theirs = pty.openpty()
    env = os.environ | {"NO_COLOR": no_colour, "TERM": "xterm"}
    subprocess.run(
        [python(), "-m", "graphpass", "dump", SAMPLES / "mlp.onnx"],
        stdout=theirs,
        env=env,
        check=True,
    )
    assert (b"\x1b[" in os.read(ours, 4096)) != bool(no_colour)
    os.close(ours)
    os.close(theirs)


def test_help_version_and_completion_import_nothing_heavy():
    for flag in ("--help", "--version"):
        done = run_cli(flag, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert done.returncode == 0 and "graphpass" in done.out
        assert not any(f" {name}\n" in done.err for name in ("numpy", "onnx", "rich"))
    asking = {
        "_GRAPHPASS_COMPLETE": "bash_complete",
        "COMP_WORDS": "graphpass op",
        "COMP_CWORD": "1",
    }
    assert run_cli(env=os.environ | asking).out.strip() == "plain,optimize"


def test_the_summary_has_a_line_for_each_pass():
    result = graphpass.optimize(CELL, "out.onnx", check=False, library=False)
    _, *lines = run("dump", CELL, "--summary").out.splitlines()
    rows = [line.split() for line in lines if not line.startswith(" ")]
    assert [row[0] for row in rows] == [record.name for record in result.passes]
    assert int(rows[0][1]) == sum(result.ops_before.values())
    assert int(rows[-1][2]) == sum(result.ops_after.values())
    assert any(line.startswith("  cse ") for line in lines)
    (fuse,) = (line for line in lines if line.startswith("fuse "))
    assert re.match(r"fuse +\d+ +\d+ +-\d+ +[\d.]+ [mu]?s +\w.*: \d", fuse)
