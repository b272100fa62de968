"""No output takes the place of an input, of another output, or of what another model needs."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import SAMPLES, normal, parse
from helpers import run_in_process as run
from warm_python import python

import graphpass

CHAIN = "g (float[n,512] x) => (float[n,512] y) { t = OP (x) u = Mul (t, w) y = Neg (u) }"
TORCHSCRIPT = """graph(%self : __torch__.Scale, %x : Float(2, 512)):
  %w : Tensor = prim::GetAttr[name="w"](%self)
  %y : Tensor = aten::mul(%x, %w)
  return (%y)
"""


def save(name, op="Tanh", seed=0, **options):
    onnx.save(parse(CHAIN.replace("OP", op), w=normal(512, seed=seed)), name, **options)


def snapshot():
    """Python itself caches the bytecode of a plugin."""
    files = [path for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return {path: path.read_bytes() for path in files}


def assert_refused(line, reason):
    before = snapshot()
    done = run(*line.split())
    assert done.returncode == 2 and re.search(reason, done.err), done.err
    assert snapshot() == before


@pytest.fixture
def files():
    save("m.onnx", save_as_external_data=True, location="m.bin")
    x = normal(2, 512)
    np.savez("in.npz", x=x)
    np.save("x.npy", x)
    Path("sets/test_data_set_0").mkdir(parents=True)
    onnx.save_tensor(onnx.numpy_helper.from_array(x), "sets/test_data_set_0/input_0.pb")
    shutil.copy(SAMPLES / "linear_activation_plugin.py", "plugin.py")
    Path("script.txt").write_text(TORCHSCRIPT)
    np.savez("weights.npz", w=normal(512))
    Path("ops.bin").write_text("native code")
    Path("graphpass.toml").write_text("seed = 1")
    Path("inputs.toml").write_text('inputs = ["in.npz"]')
    Path("link").symlink_to("in.npz")
    Path("here").symlink_to(".")
    Path("dangling").symlink_to("m.opt.onnx")
    os.link("in.npz", "hard-link")


INPUTS = [
    ("m.onnx", "m.onnx"),
    ("m.onnx", "m.bin"),
    ("m.onnx --inputs in.npz", "in.npz"),
    ("m.onnx --inputs in.npz", "link"),
    ("m.onnx --inputs link", "here/in.npz"),
    ("m.onnx --inputs in.npz", "hard-link"),
    ("m.onnx --inputs x=x.npy", "x.npy"),
    ("m.onnx --inputs sets", "sets/test_data_set_0/input_0.pb"),
    ("m.onnx --config inputs.toml", "in.npz"),
    ("m.onnx --custom-ops ops.bin", "ops.bin"),
    ("script.txt --weights weights.npz", "weights.npz"),
]


@pytest.mark.parametrize(("arguments", "victim"), INPUTS)
def test_no_output_replaces_an_input(files, arguments, victim):
    for line in (
        "optimize {} -o",
        "optimize {} --json",
        "check {} m.onnx --junit",
        "check {} m.onnx --markdown",
        "bench {} --json",
        "grad {} --wrt * -o out --json",
    ):
        assert_refused(
            f"{line.format(arguments)} {victim}", "is an input|is a model|belongs to m.onnx"
        )


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("optimize m.onnx --plugin plugin.py -o plugin.py", "is an input"),
        ("optimize m.onnx --json graphpass.toml", "is an input"),
        ("optimize m.onnx -o graphpass.toml", "cannot be another file"),
        ("optimize m.onnx --reproducer m.bin", "is an input"),
        ("dump m.onnx --plugin plugin.py --c plugin.py", "is an input"),
        ("dump m.onnx --dot m.bin", "m.bin"),
        ("dump script.txt --weights weights.npz --dot weights.npz", "is an input"),
        ("dump m.onnx --c same --dot same", "both the output of --c and"),
        ("dump m.onnx --folder same --dot same", "both a file and the folder"),
        ("dump m.onnx --folder . --dot 00-input.onnxtxt", "cannot be another file"),
        ("check m.onnx m.onnx --json same --junit here/same", "both the output of --json and"),
        ("optimize m.onnx --json m.opt.onnx", "is the optimized model"),
        ("optimize m.onnx --json dangling", "is the optimized model"),
        ("optimize m.onnx -o here --json m.opt.onnx.data", "is the data file"),
        ("optimize m.onnx --json m.opt.so", "is the kernel library"),
        ("optimize m.onnx --reproducer r --json r", "is the reproducer's folder"),
        ("optimize m.onnx --reproducer . -o candidate.txt", "is both the kernel library"),
        ("optimize m.onnx --reproducer . --json inputs.npz", "a part of the reproducer"),
        ("grad m.onnx --wrt x -o . --json backward.onnx", "is the backward model"),
        ("grad m.onnx --wrt x -o out --json out", "is the output folder"),
    ],
)
def test_other_collisions(files, line, reason):
    assert_refused(line, reason)


def test_a_folder_in_the_place_of_the_data_file(files):
    shutil.copytree("sets", "m.opt.onnx.data")
    assert_refused("optimize m.onnx", "not a regular file")


def test_expected_outputs(files):
    np.savez("out.npz", y=normal(2, 512))
    assert_refused("check m.onnx --inputs in.npz --expected out.npz --json out.npz", "is an input")
    stored = "sets/test_data_set_0/output_0.pb"
    onnx.save_tensor(onnx.numpy_helper.from_array(normal(2, 512)), stored)
    assert_refused(f"check m.onnx --expected sets --junit {stored}", "is an input")


def test_golden_files(files):
    graphpass.save_golden("m.onnx", "golden.npz")
    assert_refused("check m.onnx --golden golden.npz --json golden.npz", "is an input")
    assert_refused("check m.onnx --inputs golden.npz --save-golden golden.npz", "is an input")
    assert run("check", "m.onnx", "--save-golden", "golden.npz").returncode == 0


def test_the_file_behind_stdin():
    save("m.onnx")
    before = snapshot()
    for flags in (["-o", "m.onnx"], ["-o", "out.onnx", "--json", "m.onnx"]):
        with Path("m.onnx").open("rb") as model:
            command = [python(), "-m", "graphpass", "optimize", "-", *flags]
            assert subprocess.run(command, stdin=model, capture_output=True).returncode == 2
    assert snapshot() == before


def test_the_python_functions_refuse_too(files):
    before = snapshot()
    with pytest.raises(graphpass.InputError, match="is an input"):
        graphpass.optimize("m.onnx", "link", inputs=Path("in.npz"))
    stage = next(graphpass.dump("m.onnx", plugins=["plugin.py"]))
    with pytest.raises(graphpass.InputError, match="is an input"):
        stage.save("plugin.py")
    assert snapshot() == before


def test_what_does_not_collide_is_written_again_and_again(files):
    for _ in range(2):
        flags = "--inputs sets -o sets --json sets/report.json --no-check"
        assert run("optimize", "m.onnx", *flags.split()).returncode == 0
    reports = ["--json", os.devnull, "--junit", os.devnull]
    assert run("check", "m.onnx", "m.onnx", *reports).returncode == 0


def test_a_reproducer_is_no_more_than_what_was_claimed(files):
    class Break(graphpass.Pass):
        def run(self, context):
            context.model.graph[0].op_type = "Sin"

    with pytest.raises(graphpass.MismatchError):
        graphpass.optimize("m.onnx", plugins=[{"break": Break}], reproducer="r")
    for path in Path("r").iterdir():
        with pytest.raises(graphpass.InputError, match="reproducer"):
            graphpass.optimize("m.onnx", reproducer="r", reserved=[path])


def test_two_models_that_share_a_library():
    save("m.onnx")
    save("other.onnx", "Sigmoid")
    library = graphpass.optimize("m.onnx", check=False).library
    code = library.read_bytes()
    assert_refused("optimize other.onnx -o m.opt.onnxtxt --no-check", "belongs to m.opt.onnx")
    assert_refused("check m.onnx m.opt.onnx --json m.opt.so", "is a library")
    for options in ({"target": "portable"}, {"library": False}, {}):
        graphpass.optimize("m.onnx", format="text", check=False, **options)
        assert library.read_bytes() == code
    assert_refused("optimize other.onnx -o m.opt.onnx --no-check", "belongs to m.opt.onnxtxt")

    graphpass.optimize("m.onnx", format="text", check=False, target="portable")
    Path("latest.onnx").symlink_to("m.opt.onnx")
    Path("latest.so").symlink_to("m.opt.so")
    graphpass.optimize("other.onnx", "m.opt.onnx", check=False)
    assert library.read_bytes() != code


def test_another_models_data_file():
    save("m.onnx")
    save("new.onnx", seed=1)
    save("other.onnx", save_as_external_data=True, location="other.bin")
    for line in ("optimize m.onnx -o", "optimize m.onnx --json", "dump m.onnx --dot"):
        assert_refused(f"{line} other.bin", "belongs to other.onnx")

    flags = "-o out.onnx --no-check --target portable"
    assert run("optimize", "m.onnx", "--external-data", *flags.split()).returncode == 0
    Path("out.onnx").rename("kept.onnx")
    assert_refused(f"optimize new.onnx --external-data {flags}", "belongs to kept.onnx")
    assert run("optimize", "new.onnx", *flags.split()).returncode == 0
    assert graphpass.check("m.onnx", "kept.onnx").passed
