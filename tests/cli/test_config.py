import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import SAMPLES, op_counts
from helpers import run_in_process as run

import graphpass

MLP, PLUGIN = SAMPLES / "mlp.onnx", SAMPLES / "linear_activation_plugin.py"


def passes_run(*flags):
    done = run(
        "optimize", MLP, "-o", "out.onnx", "--no-check", "--no-library", "--json", "-", *flags
    )
    assert done.returncode == 0, done.err
    return [record["name"] for record in json.loads(done.out)["passes"]]


def test_each_place_and_which_one_wins(monkeypatch):
    Path("pyproject.toml").write_text('[tool.graphpass]\npasses = "dce"')
    assert passes_run() == ["dce"]
    Path("graphpass.toml").write_text('passes = ["cse", "fold"]')
    Path("named.toml").write_text('passes = "inline,dce"\nskip = ["dce"]')
    assert passes_run() == ["cse", "fold"] and passes_run("--config", "named.toml") == ["inline"]
    assert passes_run("--passes", "fuse") == ["fuse"] and "lower" in passes_run("--no-config")
    Path("inner").mkdir()
    monkeypatch.chdir("inner")
    assert passes_run() == ["cse", "fold"]


def test_options_and_dims_reach_the_passes():
    Path("graphpass.toml").write_text(
        "dims = {batch = 3}\n[options.pack-matmul]\nmin_weights = 99999"
    )
    text = run("dump", MLP, "--passes").out
    assert "float[3,64] x" in text and "after pack-matmul" not in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('pases = "dce"', "no setting 'pases'. Did you mean 'passes'?"),
        ('seed = "one"', "seed takes a whole number"),
        ("[options.batchmm]\nmin_sides = 2", "Did you mean 'min_side'?"),
        ("version = 2", "reads version 1"),
        ("seed = 1\nskip = [dce]", "graphpass.toml:2:9"),
        ('plugins = ["evil.py"]', "has to be named: --config"),
        ('custom-ops = ["evil.so"]', "has to be named: --config"),
    ],
)
def test_errors(text, message):
    Path("graphpass.toml").write_text(text)
    Path("evil.py").write_text("open('sprung', 'w')")
    done = run("optimize", MLP, "-o", "out.onnx")
    assert done.returncode == 2 and message in done.err and not Path("sprung").exists()


def test_the_sample_plugin_sees_linear_whole():
    result = graphpass.optimize(MLP, "out.onnx", plugins=[PLUGIN], measure=False)
    names = [record.name for record in result.passes]
    assert names.index("linear-activation") < names.index("decompose")
    assert result.check.passed and op_counts()["FusedGemm"] == 1
    graphpass.optimize(MLP, "out.onnx", plugins=[PLUGIN], passes="decompose,custom", check=False)
    assert op_counts()["FusedGemm"] == 0


def test_a_pass_from_an_installed_package(monkeypatch, tmp_path):
    shutil.copy(PLUGIN, "backend.py")
    Path("backend-1.dist-info").mkdir()
    Path("backend-1.dist-info/METADATA").write_text("Name: backend\nVersion: 1")
    entry = "[graphpass.passes]\nbackend = backend:FuseLinearActivation"
    Path("backend-1.dist-info/entry_points.txt").write_text(entry)
    monkeypatch.syspath_prepend(tmp_path)
    assert "backend" in passes_run() and "backend" not in passes_run("--skip", "custom")
    assert "needs_bias=False" in run("dump", "--passes").out


def test_a_plugin_that_fails_is_located():
    lines = ["import graphpass", "class P(graphpass.Pass):", "  def run(self, context): 1 / 0"]
    Path("plugin.py").write_text("\n".join([*lines, "PASSES = {'p': P}"]))
    done = run("optimize", MLP, "-o", "out.onnx", "--plugin", "plugin.py")
    assert done.returncode == 2 and "ZeroDivisionError" in done.err and "plugin.py:3" in done.err


def give_away(path, user=-1, group=-1):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, user, group)


def link_into_an_open_folder(file):
    Path("open").mkdir()
    Path("open").chmod(0o777)
    file.symlink_to(file.rename("open/real.toml"))


OPENINGS = {
    "its mode": lambda file: file.chmod(0o646),
    "its folder's mode": lambda file: file.parent.chmod(0o777),
    "its owner": lambda file: give_away(file, user=12345),
    "its folder's owner": lambda file: give_away(file.parent, user=12345),
    "its group": lambda file: (give_away(file, group=1), file.chmod(0o664)),
    "a link": link_into_an_open_folder,
}


@pytest.mark.parametrize("opening", OPENINGS)
@pytest.mark.parametrize("name", ["graphpass.toml", "pyproject.toml"])
def test_a_found_file_that_others_may_write_is_refused(name, opening):
    Path(name).write_text('[tool.graphpass]\npasses = "dce"')
    OPENINGS[opening](Path(name))
    done = run("check", MLP, MLP)
    assert done.returncode == 2 and all(s in done.err for s in (name, "--no-config", "chmod"))
    assert passes_run("--config", name) == ["dce"] and "lower" in passes_run("--no-config")


def test_a_private_group_and_a_sticky_folder_let_no_one_else_write(monkeypatch):
    monkeypatch.setattr("pwd.getpwuid", lambda uid: SimpleNamespace(pw_name="me"))
    monkeypatch.setattr("grp.getgrgid", lambda gid: SimpleNamespace(gr_name="me", gr_mem=[]))
    Path("graphpass.toml").write_text('passes = "dce"')
    Path("graphpass.toml").chmod(0o664)
    Path().chmod(0o1777)
    assert passes_run() == ["dce"]
