"""A broken environment costs the library, and nothing else."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import parse

import graphpass
from graphpass.libraries import cache

MODEL = parse("g (float[n] x) => (float[n] y) { t = Tanh (x) y = Neg (t) }")
WORKS = f'exec {shutil.which("cc")} "$@" -O0'
"""No other test shares the objects of such a compiler, so it has to be quick."""
STUBS = {
    "fails": "echo 'no developer tools were found' >&2; exit 1",
    "writes nothing": "exit 0",
    "has no headers": f'exec {shutil.which("cc")} -nostdinc "$@"',
    "is too old": f'exec {shutil.which("cc")} -D__builtin_convertvector=unknown "$@"',
}


def script(name, line):
    path = Path("bin", name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
    return path


def optimize():
    result = graphpass.optimize(MODEL, "out.onnx", arch="baseline", measure=False)
    assert result.check.passed
    return result


@pytest.mark.parametrize("stub", STUBS)
def test_a_stub_gives_way_to_the_next_compiler(stub, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    script("gcc", WORKS)
    folder = script("cc", STUBS[stub]).parent
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    assert optimize().library.exists()


@pytest.mark.parametrize("command", ["bin/stub", "bin/nothing", "bin", "cc 'unclosed"])
def test_no_other_compiler_stands_in_for_the_one_that_is_asked_for(command, monkeypatch):
    script("stub", STUBS["fails"])
    monkeypatch.setenv("CC", command)
    result = optimize()
    assert result.library is None and "without generated kernels" in result.notes[0]


def test_a_compiler_by_a_relative_path(monkeypatch):
    script("mine", WORKS)
    monkeypatch.setenv("CC", "bin/mine")
    assert optimize().library.exists()


def test_a_cache_that_cannot_be_written(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("GRAPHPASS_CACHE_DIR", str(Path("file/cache").absolute()))
    assert optimize().library.exists()


@pytest.fixture
def mount_noexec(monkeypatch):
    """Makes the folders that it is given look as if they were mounted noexec."""
    if sys.platform != "linux":
        pytest.skip("only Linux tells which folders are noexec")
    folders = []

    def statvfs(path):
        is_noexec = any(Path(path).absolute().is_relative_to(folder) for folder in folders)
        return SimpleNamespace(f_flag=os.ST_NOEXEC if is_noexec else 0)

    monkeypatch.setattr(os, "statvfs", statvfs)
    return lambda folder: folders.append(Path(folder).absolute())


def test_a_library_in_a_noexec_folder_is_loaded_from_the_cache(mount_noexec):
    mount_noexec(".")
    library = optimize().library
    loaded = cache.loadable(library)
    assert loaded.is_relative_to(os.environ["GRAPHPASS_CACHE_DIR"])
    assert loaded.read_bytes() == library.read_bytes()


def test_a_noexec_cache_as_well_is_an_error_of_the_environment(mount_noexec):
    mount_noexec("/")
    with pytest.raises(graphpass.InputError, match="noexec"):
        optimize()
    assert graphpass.optimize(MODEL, "out.onnx", arch="baseline", check=False).library.exists()
