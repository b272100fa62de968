"""A failed check can be repeated, and a folder can be held to its golden outputs."""

import shlex
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import normal, parse
from helpers import run_in_process as run

import graphpass


def save(path, op="Relu (x)"):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    onnx.save(parse(f"g (float[n,8] x) => (y) <float top = {{50}}> {{ y = {op} }}"), path)


@pytest.mark.parametrize("models", [("a/m 1.onnx", "b/m 1.onnx"), ("a", "b")])
def test_the_printed_command_repeats_a_failure(models):
    save("a/m 1.onnx", "Identity (x)")
    save("b/m 1.onnx", "Min (x, top)")
    done = run("check", *models, "--json=r.json", "--junit", "r.xml", "--seed", "3")
    *command, saved = shlex.split(done.out.splitlines()[-1])
    assert command == ["graphpass", "check", "a/m 1.onnx", "b/m 1.onnx", "--seed", "3", "--inputs"]
    assert stat.S_IMODE(Path(saved).stat().st_mode) == 0o600 and np.load(saved)["x"].max() > 50
    again = run(*command[1:], saved)
    assert again.returncode == 1 and f"differs on {saved}" in again.out
    assert "To repeat" not in again.out


def test_only_generated_inputs_of_a_mismatch_are_saved():
    save("a.onnx")
    save("b.onnx", "Abs (x)")
    assert graphpass.check("a.onnx", "a.onnx").saved_inputs is None
    assert graphpass.check("a.onnx", "b.onnx", inputs={"x": normal(2, 8)}).saved_inputs is None


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda: None, "match for 2 models"),
        (lambda: save("models/inner/b.onnx", "Abs (x)"), "inner/b.onnx: the output 'y' differs"),
        (lambda: Path("models/a.onnx").unlink(), "a.onnx is missing"),
        (lambda: save("models/c.onnx"), "c.onnx is new"),
    ],
)
def test_golden_outputs_of_a_folder(change, problem):
    save("models/a.onnx")
    save("models/inner/b.onnx", "Neg (x)")
    assert run("check", "models", "--save-golden", "g.npz").returncode == 0
    change()
    done = run("check", "models", "--golden", "g.npz")
    assert problem in done.out and done.returncode == (not problem.startswith("match"))


def test_an_optimized_folder_is_held_to_those_of_its_source():
    save("models/a.onnx", "Tanh (x) z = Mul (y, x)")
    graphpass.save_golden("models", "g.npz")
    graphpass.optimize_folder("models", "fast", check=False)
    assert graphpass.check("fast", golden="g.npz").passed


def test_a_golden_file_is_for_a_folder_or_for_a_model():
    save("models/a.onnx")
    graphpass.save_golden("models", "folder.npz")
    graphpass.save_golden("models/a.onnx", "model.npz")
    assert "saved for a folder" in run("check", "models/a.onnx", "--golden", "folder.npz").err
    assert "saved for one model" in run("check", "models", "--golden", "model.npz").err
