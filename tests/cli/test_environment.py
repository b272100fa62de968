"""A broken environment never reads as a mismatch, and never ends in a traceback."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import even_clock
import onnx
import pytest
from helpers import SAMPLES, parse
from warm_python import python

import graphpass

CHAIN = parse("g (float[n] x) => (float[n] y) { t = Tanh (x) y = Neg (t) }")
GRAPHPASS = shlex.join([sys.executable, even_clock.__file__])


@pytest.fixture(autouse=True)
def models():
    onnx.save(CHAIN, "m.onnx")
    onnx.save(CHAIN, "模型.onnx")
    onnx.save(parse("g (float[n] x) => (float[n] y) { y = Exp (x) }"), "other.onnx")


def warm(**variables):
    return shlex.join([python(**variables), even_clock.__file__])


def shell(script, before=(), **variables):
    done = subprocess.run(
        [*before, "sh", "-c", script], capture_output=True, env=os.environ | variables
    )
    done.out, done.err = (text.decode(errors="replace") for text in (done.stdout, done.stderr))
    assert "Traceback" not in done.err and "Exception" not in done.err, done.err
    return done


def with_noexec(script, **variables):
    """Run with the folder `noexec` mounted so, in a mount namespace of the test's own."""
    Path("noexec").mkdir()
    mount, private = "mount -t tmpfs -o noexec none noexec", ["unshare", "-rm"]
    if not shutil.which("unshare") or shell(mount, private).returncode:
        pytest.skip("this machine allows no private mount")
    return shell(f"{mount} && {script}", private, **variables)


@pytest.mark.parametrize(
    "variables",
    [
        {"PYTHONIOENCODING": "cp1252"},
        {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
    ],
    ids=["code page", "locale"],
)
def test_names_that_cannot_be_encoded(variables):
    commands = ["optimize 模型.onnx --strict", "check 模型.onnx 模型.opt.onnx --strict --junit -"]
    done = shell(" && ".join(f"{warm(**variables)} {line}" for line in commands), **variables)
    assert done.returncode == 0 and "with and without the library" in done.out, done.err
    done = shell(f"{warm(**variables)} dump 没有.onnx", **variables)
    assert done.returncode == 2 and "No such file" in done.err


def test_a_data_file_needs_a_name_in_utf_8():
    name = os.fsdecode(b"\xff.onnx")
    with pytest.raises(graphpass.InputError, match="UTF-8"):
        graphpass.optimize(SAMPLES / "mlp.onnx", name, external_data=True, target="portable")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("dump m.onnx >/dev/full", 2),
        ("dump missing.onnx 2>/dev/full", 2),
        ("--no-such-flag 2>/dev/full", 2),
        ("check m.onnx m.onnx <&- >&- 2>&-", 0),
        ("check m.onnx other.onnx >&-", 1),
    ],
)
def test_streams_that_cannot_be_written(line, status):
    # Only a new interpreter finds its streams closed.
    command = GRAPHPASS if "&-" in line else warm()
    assert shell(f"{command} {line}").returncode == status


def test_a_missing_temporary_folder(monkeypatch):
    assert shell(f"{warm()} optimize m.onnx --strict", TMPDIR="/no/such/folder").returncode == 0
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    with pytest.raises(graphpass.InputError, match="TMPDIR"):
        graphpass.optimize("m.onnx")


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_noexec_output_folder_is_checked_through_a_copy(has_cache, tmp_path):
    cache = {} if has_cache else {"GRAPHPASS_CACHE_DIR": str(tmp_path / "noexec")}
    done = with_noexec(f"{GRAPHPASS} optimize m.onnx -o noexec --strict && ls noexec", **cache)
    assert done.returncode == 0 and "with and without the library" in done.out, done.err
    assert "mounted noexec" in done.err and done.out.endswith("m.opt.so\n")


def test_nowhere_to_load_a_library_from(tmp_path):
    script = "import graphpass, numpy; graphpass.Executor('m.onnx').run({'x': numpy.ones(1, 'f')})"
    folders = dict.fromkeys(["TMPDIR", "GRAPHPASS_CACHE_DIR"], str(tmp_path / "noexec"))
    done = with_noexec(
        f'{sys.executable} -c "{script}" || exit 9; {GRAPHPASS} optimize m.onnx -o noexec',
        **folders,
    )
    assert done.returncode == 2 and "runs without generated kernels" in done.err
    assert "error: the kernel library cannot be loaded" in done.err
