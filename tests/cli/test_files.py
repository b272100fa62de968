"""Outputs appear together or not at all, and what was there before survives any failure."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import even_clock
import onnx
import pytest
from helpers import SAMPLES, parse
from helpers import run_in_process as run
from warm_python import python

import graphpass

NEW = ["optimize", str(SAMPLES / "lstm.onnx"), "-o", "out/m.onnx", "--external-data", "--no-check"]


def contents():
    return {path.name: path.read_bytes() for path in Path("out").glob("[!.]*")}


@pytest.fixture
def earlier():
    Path("out").mkdir()
    graphpass.optimize(SAMPLES / "mlp.onnx", "out/m.onnx", external_data=True, check=False)
    assert sorted(contents()) == ["m.onnx", "m.onnx.data", "m.so"]
    return contents()


def run_after(preparation):
    # A shell that runs tests in the background makes them ignore Ctrl-C.
    lines = [
        "import os, signal, resource",
        "signal.signal(signal.SIGINT, signal.default_int_handler)",
    ]
    script = "\n".join([*lines, preparation, "from graphpass.cli.main import main", "main()"])
    return subprocess.run([python(), "-c", script, *NEW], capture_output=True, text=True)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_mid_write(earlier, number):
    done = run_after(f"""
import graphpass.formats.save as save
def cut_short(tensor):
    yield b"half"
    os.kill(os.getpid(), {int(number)})
save.chunks = cut_short""")
    assert done.returncode in (-number, 128 + number) and "Traceback" not in done.stderr
    assert contents() == earlier
    assert len(os.listdir("out")) == 3 + (number == signal.SIGKILL)
    for leftover in Path("out").glob(".*"):
        os.utime(leftover, (0, 0))
    assert run(*NEW).returncode == 0 and len(os.listdir("out")) == 3


@pytest.mark.parametrize("step", range(6))
def test_a_failure_between_two_renames(earlier, step, monkeypatch):
    replace, moves = Path.replace, []

    def watched(source, target):
        if "out" in source.parts:
            moves.append(target)
            if len(moves) == step + 1:
                raise OSError(5, "Input/output error")
            # What a kill at this moment would leave:
            assert "m.onnx" not in contents() or contents() == earlier
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", watched)
    assert run(*NEW).returncode == 2
    assert contents() == earlier and len(os.listdir("out")) == 3


def test_ctrl_c_between_two_renames_lets_them_finish(earlier):
    done = run_after("""
import pathlib
replace = pathlib.Path.replace
def interrupted(source, target):
    if "out" in source.parts:
        os.kill(os.getpid(), signal.SIGINT)
    return replace(source, target)
pathlib.Path.replace = interrupted""")
    assert done.returncode == 130 and contents().keys() == earlier.keys()
    assert graphpass.check(SAMPLES / "lstm.onnx", "out/m.onnx").passed


def test_a_full_disk(earlier):
    done = run_after("resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))")
    assert done.returncode == 2 and "cannot write out/m.onnx" in done.stderr
    assert contents() == earlier and len(os.listdir("out")) == 3


def test_a_read_only_folder(earlier):
    command = [sys.executable, "-m", "graphpass", *NEW]
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("root writes anywhere, and there is no setpriv to stop that")
        command[:0] = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    Path("out").chmod(0o555)
    done = subprocess.run(command, capture_output=True, text=True)
    Path("out").chmod(0o755)
    assert done.returncode == 2 and "Permission denied" in done.stderr and contents() == earlier


def test_a_failing_compiler(earlier, monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ['CC']} -Dgp_kernel=+")
    done = run(*NEW)
    assert done.returncode == 2 and "--no-library" in done.err and contents() == earlier


def test_two_runs_share_one_cache(tmp_path):
    env = os.environ | {"GRAPHPASS_CACHE_DIR": str(tmp_path / "cache")}
    onnx.save(parse("g (float[n] x) => (float[n] y) { t = Tanh (x) y = Neg (t) }"), "m.onnx")

    def optimize(name):
        arguments = ["optimize", "m.onnx", "-o", name, "--strict"]
        return subprocess.run([python(), even_clock.__file__, *arguments], env=env).returncode

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(optimize, ["a.onnx", "b.onnx"])) == [0, 0]
    assert Path("a.so").read_bytes() == Path("b.so").read_bytes()
    assert (tmp_path / "cache/kernels-1").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "output", ["model.onnx", "./model.onnx", "weights.data", "weights", "alias.onnx"]
)
def test_an_input_is_never_replaced(output):
    model = onnx.load(SAMPLES / "mlp.onnx")
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights.data")
    Path("alias.onnx").symlink_to("model.onnx")
    before = {name: Path(name).read_bytes() for name in ("model.onnx", "weights.data")}
    done = run("optimize", "model.onnx", "-o", output)
    assert done.returncode == 2 and "is an input" in done.err
    assert {name: Path(name).read_bytes() for name in before} == before


def test_an_old_library_goes_and_a_strangers_file_stays(earlier):
    graphpass.optimize(SAMPLES / "mlp.onnx", "out/m.onnx", target="portable", check=False)
    assert "m.so" not in contents()
    Path("out/m.so").write_bytes(b"someone else's")
    assert run(*NEW).returncode == 2 and contents()["m.so"] == b"someone else's"


def test_only_a_library_that_this_user_built_loads_unasked(earlier, tmp_path, monkeypatch):
    def used_library(**options):
        report = graphpass.check(SAMPLES / "mlp.onnx", "out/m.onnx", **options)
        assert any(run.library for run in report.runs) == (not report.left_out)
        return report.passed

    assert used_library()
    shutil.copytree(
        os.environ["GRAPHPASS_CACHE_DIR"], "shared", ignore=shutil.ignore_patterns("tmp*")
    )
    Path("shared/kernels-1").chmod(0o777)
    for cache in ("shared", "empty"):
        monkeypatch.setenv("GRAPHPASS_CACHE_DIR", str(tmp_path / cache))
        assert not used_library() and used_library(trust_library=True)
        with pytest.warns(UserWarning, match="not built by this user"):
            graphpass.session("out/m.onnx")
