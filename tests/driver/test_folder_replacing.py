"""What a run keeps of the source folder, and of a folder that is already there."""

import os
import shutil
from pathlib import Path

import onnx
import pytest
from helpers import assert_same, normal, open_session, parse
from helpers import run_in_process as run

import graphpass
from graphpass.formats import staging

FEED = {"x": normal(2, 64)}


def save(path, location=None, seed=0, **more):
    Path(path).parent.joinpath(location or "").parent.mkdir(parents=True, exist_ok=True)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    text = (
        "g (float[n,64] x) => (float[n,64] y) { p = MatMul (x, v) t = Tanh (p) y = MatMul (t, w) }"
    )
    model = parse(text, v=normal(64, 64), w=normal(64, 64, seed=seed))
    onnx.save(model, path, save_as_external_data=bool(location or more), location=location, **more)


def optimize(**options):
    return graphpass.optimize_folder("in", "out", check=False, library=False, **options)


def names(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("[!.]*")}


def assert_same_models(*models):
    for name in models:
        got, want = (open_session(f"{side}/{name}").run(None, FEED) for side in ("out", "in"))
        assert_same(got, want)


@pytest.fixture(autouse=True)
def source():
    save("in/m.onnx")
    Path("in/config.json").write_text("{}")


def during(action):
    return lambda activity: activity.startswith("copying") and action()


@pytest.fixture(params=["exchange", "renames"])
def either_swap(request, monkeypatch):
    if request.param == "renames":
        monkeypatch.setattr(staging, "_exchange", lambda first, second: False)


@pytest.mark.usefixtures("either_swap")
def test_what_was_saved_before_or_during_a_run_is_kept():
    save("in/old/m.onnx")
    optimize()
    shutil.rmtree("in/old")
    Path("out/old/notes.txt").write_text("before")
    Path("out/link").symlink_to("nowhere")
    assert run("dump", "in/m.onnx", "--folder", "out", "--passes", "").returncode == 0
    optimize(progress=during(lambda: shutil.copytree("in", "out/new/deep")))
    optimize()
    assert Path("out/old/notes.txt").read_text() == "before" and Path("out/link").is_symlink()
    assert names("out/new/deep") == names("in") and Path("out/00-input.onnxtxt").exists()
    assert not Path("out/old/m.onnx").exists()


@pytest.mark.usefixtures("either_swap")
@pytest.mark.parametrize("name", ["config.json", "late.txt"])
def test_a_file_that_is_saved_at_the_last_instant(name, monkeypatch):
    optimize()
    swap = staging._swap

    def late(hidden, output):
        monkeypatch.setattr(staging, "_swap", swap)
        Path("out", name).write_text("mine")
        swap(hidden, output)

    monkeypatch.setattr(staging, "_swap", late)
    done = run("optimize", "in", "-o", "out", "--no-check", "--no-library")
    assert done.returncode == (2 if name == "config.json" else 0)
    assert Path("out", name).read_text() == "mine" and not list(Path().glob(".graphpass-*"))


def test_a_folder_that_appears_during_the_run():
    with pytest.raises(graphpass.InputError, match="would be lost"):
        optimize(progress=during(lambda: save("out/m.onnx", seed=1)))
    assert os.listdir("out") == ["m.onnx"]


def test_a_folder_without_a_record_is_replaced_only_if_nothing_is_lost():
    shutil.copytree("in", "out")
    with pytest.raises(graphpass.InputError, match="no record"):
        optimize()
    Path("out/m.onnx").unlink()
    optimize()
    shutil.rmtree("out")
    Path("out").mkdir()
    optimize()


@pytest.mark.parametrize("location", ["m.onnx_data", "weights/all.bin"])
def test_a_data_file_keeps_its_name(location):
    save("in/m.onnx", location)
    assert optimize().models["m.onnx"].data == Path("out", location)
    assert names("out") == names("in")
    assert_same_models("m.onnx")


def test_each_of_several_data_files_keeps_its_name():
    save("in/m.onnx", all_tensors_to_one_file=False)
    optimize()
    assert names("out") == names("in") >= {"v", "w"}
    assert all(Path("out", name).stat().st_size == 64 * 64 * 4 for name in "vw")
    assert_same_models("m.onnx")


def test_models_that_share_a_data_file_share_their_equal_weights():
    save("in/m.onnx", "shared.bin")
    save("in/other.onnx", "shared.bin", seed=1)
    optimize()
    assert names("out") == names("in") and Path("out/shared.bin").stat().st_size == 3 * 64 * 64 * 4
    assert_same_models("m.onnx", "other.onnx")
    Path("in/other.onnx").rename("in/other.bak")
    with pytest.raises(graphpass.InputError, match=r"other\.bak needs"):
        optimize()


def test_links_to_models_and_to_their_data_survive():
    save("in/v2/model.onnx", "data")
    save("in/blob", "blob.bin")
    links = {"latest": "v2", "model.onnx": "latest/model.onnx", "data": "v2/data", "b.onnx": "blob"}
    for name, to in links.items():
        Path("in", name).symlink_to(to)
    Path("in/absolute").symlink_to(Path("in/config.json").absolute())
    assert set(optimize().models) == {"m.onnx", "v2/model.onnx", "b.onnx"}
    assert all(Path("out", name).readlink() == Path(to) for name, to in links.items())
    assert Path("out/absolute").readlink() == Path("config.json")
    assert_same_models("model.onnx", "latest/model.onnx", "b.onnx")


def test_a_link_with_other_weights_beside_it_is_another_model():
    save("in/v2/model.onnx", "data")
    save("in/model.onnx", "data", seed=1)
    Path("in/model.onnx").unlink()
    Path("in/model.onnx").symlink_to("v2/model.onnx")
    optimize()
    assert_same_models("model.onnx", "v2/model.onnx")


def test_a_link_finds_a_data_file_that_is_new():
    Path("in/sub").mkdir()
    Path("in/sub/link.onnx").symlink_to("../m.onnx")
    optimize(external_data=True)
    assert Path("out/sub/m.onnx.data").samefile("out/m.onnx.data")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["grad", "in/m.onnx", "--wrt", "x", "--no-check", "--no-library", "-o"], "forward.onnx"),
        (["dump", "in/m.onnx", "--passes", "", "--folder"], "00-input.onnxtxt"),
    ],
)
def test_a_command_replaces_only_its_own_files_in_a_folder(command, name):
    assert run(*command, "out").returncode == 0
    save("in/m.onnx", seed=1)
    assert run(*command, "out").returncode == 0
    Path("out", name).write_text("edited")
    done = run(*command, "out")
    assert done.returncode == 2 and "would be lost" in done.err
    assert Path("out", name).read_text() == "edited"
