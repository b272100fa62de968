"""No output has more readers than its sources, or than the file that it replaces."""

import os
import struct
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import normal, parse
from helpers import run_in_process as run
from warm_python import python

import graphpass

QUICK = {"check": False, "library": False}
WRONG_PASS = """
import graphpass
class Wrong(graphpass.Pass):
    def run(self, context):
        for node in context.model.graph:
            node.op_type = node.op_type.replace("Tanh", "Sin")
PASSES = {"wrong": Wrong}
"""
COMMANDS = {
    "optimize": "optimize in/m.onnx -o out/m.onnx --no-check --json out/j --markdown out/m",
    "folder": "optimize in -o out/folder --no-check --json out/j",
    "reproducer": "optimize in/m.onnx -o out/m.onnx --no-library --plugin wrong.py "
    "--reproducer out/r --json out/j",
    "check": "check in/m.onnx in/m.onnx --json out/j --junit out/x --markdown out/m",
    "golden": "check in/m.onnx --save-golden out/golden.npz",
    "bench": "bench in/m.onnx --seconds 0 --json out/j",
    "grad": "grad in/m.onnx --wrt x --no-check --no-library -o out/g --json out/j",
    "dump": "dump in/m.onnx --folder out/d --c out/c --dot out/dot",
}


def mode(path):
    return Path(path).stat().st_mode & 0o777


def open_to_others(folder):
    """Return the files that someone who may enter the folder can read."""
    for path in Path(folder).iterdir():
        if mode(path) & 0o077:
            yield from open_to_others(path) if path.is_dir() else [path]


@pytest.fixture(autouse=True)
def model():
    earlier = os.umask(0o022)
    for name in ("in", "out"):
        Path(name).mkdir()
    text = "g (float[n,64] x) => (float[n,64] y) { p = MatMul (x, w) t = Tanh (p) y = Mul (t, p) }"
    onnx.save(parse(text, w=normal(64, 64)), "in/m.onnx", save_as_external_data=True, location="w")
    Path("in/w").chmod(0o644)
    np.savez("x.npz", x=normal(2, 64))
    Path("wrong.py").write_text(WRONG_PASS)
    yield
    os.umask(earlier)


@pytest.mark.parametrize("private", ["in/w", "x.npz"])
@pytest.mark.parametrize("command", COMMANDS)
def test_every_output_of_a_private_source_is_private(command, private):
    words = COMMANDS[command].split()
    if private == "x.npz":
        words += ["--weights" if command == "dump" else "--inputs", private]
        if command == "dump":
            Path("graph.txt").write_text(
                "graph(%x : Float(2)):\n  %y : Float(2) = aten::tanh(%x)\n  return (%y)\n"
            )
            np.savez(private)
            words[1] = "graph.txt"
    Path(private).chmod(0o600)
    done = run(*words)
    assert done.returncode == (command == "reproducer"), done.err
    assert os.listdir("out") and not list(open_to_others("out"))


@pytest.mark.parametrize(
    ("source", "umask", "expected"),
    [(0o644, 0o022, 0o644), (0o666, 0o027, 0o640), (0o640, 0o022, 0o640), (0o404, 0o022, 0o600)],
)
def test_the_source_and_the_umask_both_count(source, umask, expected):
    Path("in/notes").touch()
    for name in ("in/m.onnx", "in/notes"):
        Path(name).chmod(source)
    os.umask(umask)
    graphpass.optimize("in/m.onnx", "m.onnx", **QUICK)
    graphpass.optimize_folder("in", "out", **QUICK)
    assert {*map(mode, ["m.onnx", "m.onnx.data", "out/m.onnx", "out/w", "out/notes"])} == {expected}


def test_a_chmod_of_an_output_survives():
    def write():
        graphpass.optimize("in/m.onnx", "m.onnx", **QUICK)
        graphpass.optimize_folder("in", "out", **QUICK)
        run("dump", "in/m.onnx", "--dot", "dot")

    write()
    modes = {"m.onnx": 0o600, "dot": 0o640, "out": 0o750, "out/w": 0o600, "out/m.onnx": 0o644}
    for name, given in modes.items():
        Path(name).chmod(given)
    write()
    assert {name: mode(name) for name in modes} == modes


def test_a_private_folder_counts_only_outside_itself(tmp_path, monkeypatch):
    real = os.stat

    def stat(path, **options):  # The test's own folders are private, and have to seem open.
        status = real(path, **options)
        is_above = tmp_path.is_relative_to(Path(path).absolute())
        return os.stat_result((status.st_mode | 0o055, *status[1:])) if is_above else status

    monkeypatch.setattr(os, "stat", stat)
    Path("in").chmod(0o700)
    Path("link.onnx").symlink_to("in/m.onnx")
    Path("w").symlink_to("in/w")
    assert mode(graphpass.optimize("in/m.onnx", "out/a.onnx", **QUICK).output) == 0o600
    assert mode(graphpass.optimize("link.onnx", "out/b.onnx", **QUICK).output) == 0o600
    graphpass.optimize_folder("in", "out/folder", **QUICK)
    assert (mode("out/folder"), mode("out/folder/m.onnx")) == (0o700, 0o644)
    assert mode(graphpass.optimize("in/m.onnx", **QUICK).output) == 0o644


def test_only_the_sources_own_group_may_read(monkeypatch):
    other = 12345 if os.geteuid() == 0 else max({*os.getgroups()} - {os.getegid()}, default=None)
    if other is None:
        pytest.skip("this user has one group")
    os.chown("in/m.onnx", -1, other)
    Path("in/m.onnx").chmod(0o640)
    graphpass.optimize("in/m.onnx", "a.onnx", **QUICK)
    assert (mode("a.onnx"), Path("a.onnx").stat().st_gid) == (0o640, other)
    Path("in/w").chmod(0o640)
    assert mode(graphpass.optimize("in/m.onnx", "b.onnx", **QUICK).output) == 0o600
    Path("in/w").chmod(0o644)
    monkeypatch.setattr(os, "chown", lambda *arguments, **options: None)
    assert mode(graphpass.optimize("in/m.onnx", "c.onnx", **QUICK).output) == 0o600


def test_a_list_of_readers_is_not_taken_for_the_group():
    entries = [(1, 6, -1), (2, 4, 12345), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr("in/m.onnx", "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("this file system has no access control lists")
    assert mode("in/m.onnx") == 0o640
    assert mode(graphpass.optimize("in/m.onnx", "a.onnx", **QUICK).output) == 0o600


def test_a_private_file_on_stdin():
    onnx.save(onnx.load("in/m.onnx"), "whole.onnx")
    Path("whole.onnx").chmod(0o600)
    flags = "optimize - -o out/m.onnx --no-check --no-library --json out/j".split()
    with Path("whole.onnx").open("rb") as file:
        subprocess.run([python(), "-m", "graphpass", *flags], stdin=file, check=True)
    assert not list(open_to_others("out"))
