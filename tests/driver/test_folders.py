"""Folders of models, as Hugging Face's exporters leave them."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from helpers import assert_same, normal, open_session, parse
from helpers import run_in_process as run
from kernel_runs import kernels_run
from warm_python import python

import graphpass
from graphpass.driver.folders import models_under, settings_by_model
from graphpass.driver.settings import Settings

RECORD = ".graphpass.optimize.json"
MODELS = ["encoder.onnx", "onnx/decoder.onnx", "onnx/plain.onnx"]
FEEDS = dict(
    zip(MODELS, [{"x": normal(3, 64)}, {"h": normal(2, 64)}, {"h": normal(2, 64)}], strict=True)
)


def chain(name, op):
    return parse(
        f"""g (float[n,64] {name}) => (float[n,64] y) {{
            a = {op} ({name}) b = Mul (a, {name}) y = Add (b, w)
        }}""",
        w=normal(64),
    )


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture(autouse=True)
def export():
    Path("in/onnx").mkdir(parents=True)
    Path("in/empty").mkdir()
    onnx.save(chain("x", "Tanh"), "in/encoder.onnx")
    external = {"save_as_external_data": True, "location": "decoder.onnx_data", "size_threshold": 0}
    onnx.save(chain("h", "Sigmoid"), "in/onnx/decoder.onnx", **external)
    onnx.save(
        parse("g (float[n,64] h) => (float[64,n] y) { y = Transpose (h) }"), "in/onnx/plain.onnx"
    )
    Path("in/config.json").write_text("{}")
    Path("in/onnx/config.json").symlink_to("../config.json")
    Path("in/._encoder.onnx").write_bytes(b"\0\5\x16\7")


def test_a_folder_keeps_its_layout_and_gets_one_library():
    before = contents("in")
    done = run("optimize", "in", "-o", "out", "--json", "report.json")
    assert done.returncode == 0 and all(name in done.out for name in MODELS)
    assert contents("in") == before
    after = contents("out")
    assert [name for name in after if name.endswith(".so")] == ["kernels.so"]
    assert after["onnx/config.json"] == b"{}" and Path("out/empty").is_dir()
    assert Path("out/onnx/config.json").resolve() == Path("out/config.json").resolve()
    report = json.loads(Path("report.json").read_text())
    assert list(report["models"]) == MODELS and report["library"] == "out/kernels.so"
    assert {model["check"]["verdict"] for model in report["models"].values()} == {"match"}

    shutil.move("out", "moved")
    options = graphpass.session_options("moved", require_kernels=True)
    for name, feed in FEEDS.items():
        session = ort.InferenceSession(f"moved/{name}", options)
        assert_same(session.run(None, feed), open_session(f"in/{name}").run(None, feed))
    for name in MODELS[:2]:
        assert kernels_run(f"moved/{name}", graphpass.session_options(f"moved/{name}"), FEEDS[name])


def test_check_and_bench_have_a_case_for_each_model():
    graphpass.optimize_folder("in", "out", check=False)
    np.savez("x.npz", **FEEDS["encoder.onnx"])
    reports = "--json", "r.json", "--junit", "r.xml", "--markdown", "r.md"
    assert (
        run("check", "in", "out", "--require-kernels", "--inputs", "x.npz", *reports).returncode
        == 0
    )
    models = json.loads(Path("r.json").read_text())["models"]
    assert [any(r["library"] for r in m["runs"]) for m in models.values()] == [True, True, False]
    assert [any("x.npz" in r["inputs"] for r in m["runs"]) for m in models.values()] == [
        True,
        False,
        False,
    ]
    assert [suite.get("name") for suite in ElementTree.parse("r.xml").getroot()] == MODELS
    assert all(name in Path("r.md").read_text() for name in MODELS)
    assert len(graphpass.bench(["in", "out"], seconds=0, by_op=False)) == 2 * (3 + 3 + 2)

    onnx.save(chain("x", "Sin"), "out/encoder.onnx")
    Path("out/onnx/plain.onnx").rename("out/other.onnx")
    report = graphpass.check("in", "out")
    assert {name: model.passed for name, model in report.models.items()} == {
        "encoder.onnx": False,
        "onnx/decoder.onnx": True,
        "onnx/plain.onnx": False,
        "other.onnx": False,
    }
    assert not report.passed and "encoder.onnx" in report.summary()


def test_a_snapshot_of_hugging_faces_cache_is_copied_from_its_blobs():
    snapshot = Path("models--a--b/snapshots/0123")
    snapshot.mkdir(parents=True)
    Path("models--a--b/blobs").mkdir()
    for index, name in enumerate(["encoder.onnx", "config.json"]):
        shutil.copyfile(f"in/{name}", f"models--a--b/blobs/{index}")
        (snapshot / name).symlink_to(f"../../blobs/{index}")
    graphpass.optimize_folder(snapshot, "out", check=False)
    shutil.rmtree("models--a--b")
    assert sorted(contents("out")) == [RECORD, "config.json", "encoder.onnx", "kernels.so"]


def test_an_optimized_folder_is_optimized_again():
    graphpass.optimize_folder("in", "out", check=False)
    graphpass.optimize_folder("out", "again", check=False)
    assert contents("again").keys() == contents("out").keys()
    assert graphpass.check("in", "again", require_kernels=True).passed


BAD = {
    "has no model": (lambda: [Path("in", name).unlink() for name in MODELS], []),
    "broken.onnx": (lambda: Path("in/onnx/broken.onnx").write_bytes(b"\x08\x07\x3a\xff\xff"), []),
    "is a link out of": (lambda: Path("in/secret").symlink_to(__file__), []),
    "leads nowhere": (lambda: Path("in/gone").symlink_to("missing"), []),
    "neither a file nor": (lambda: os.mkfifo("in/pipe"), []),
    "would be lost": (lambda: Path("out/config.json").write_text("mine"), []),
    "has no record that graphpass wrote it": (lambda: Path("out", RECORD).unlink(), []),
    "a newer graphpass": (lambda: Path("out", RECORD).write_text('{"version": 2}'), []),
    "a name that the optimized folder needs": (lambda: Path("in/kernels.so").write_text("x"), []),
    "in/onnx/new is inside": (lambda: None, ["-o", "in/onnx/new"]),
    "is inside": (lambda: Path("link").symlink_to("in"), ["-o", "link/new"]),
    "holds": (lambda: None, ["-o", "."]),
    "it is a file": (lambda: Path("file").touch(), ["-o", "file"]),
    "which is replaced": (lambda: None, ["--json", "out/report.json"]),
    "is for one model": (lambda: None, ["--outputs", "a"]),
    "no model in the folder has 'm'": (lambda: None, ["--dim", "m=2"]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_folder_is_named_and_nothing_is_lost(message):
    graphpass.optimize_folder("in", "out", check=False, library=False)
    spoil, flags = BAD[message]
    spoil()
    before = contents(".")
    done = run("optimize", "in", "-o", "out", "--no-check", *flags)
    assert done.returncode == 2 and message in " ".join(done.err.split())
    assert contents(".") == before


def test_a_full_disk_leaves_the_old_folder_whole(monkeypatch):
    graphpass.optimize_folder("in", "out", check=False, target="portable")
    before = contents(".")

    def refuse(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(graphpass.InputError, match="No space left"):
        graphpass.optimize_folder("in", "out", check=False)
    assert contents(".") == before


KILLED = """
import os, sys, graphpass

def die_at(activity):
    if activity.startswith(sys.argv[1]):
        os.kill(os.getpid(), 9)

def on_event(event, arguments):
    if event == "os.rename" and os.path.abspath(arguments[1]) == os.path.abspath("out"):
        die_at("the last rename")

sys.addaudithook(on_event)
graphpass.optimize_folder("in", "out", check=False, progress=die_at)
"""


@pytest.mark.parametrize("moment", ["onnx/decoder.onnx", "copying"])
def test_a_kill_leaves_the_old_folder_whole(moment):
    graphpass.optimize_folder("in", "out", check=False, target="portable")
    before = contents("out")
    assert subprocess.run([python(), "-c", KILLED, moment]).returncode == -signal.SIGKILL
    assert contents("out") == before
    graphpass.optimize_folder("in", "out", check=False)
    assert "kernels.so" in contents("out")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux exchanges two folders")
def test_the_output_is_never_away():
    graphpass.optimize_folder("in", "out", check=False, target="portable")
    subprocess.run([python(), "-c", KILLED, "the last rename"], check=True)
    assert "kernels.so" in contents("out")


def test_the_table_does_not_show_noise_as_the_error_of_a_match():
    steps = " ".join(f"m{n} = MatMul (s{n}, w{n}) s{n + 1} = Sin (m{n})" for n in range(12))
    Path("chaos").mkdir()
    text = f"g (float[n,64] s0) => (s12) {{ {steps} }}"
    onnx.save(
        parse(text, **{f"w{n}": normal(64, 64, seed=n) for n in range(12)}), "chaos/model.onnx"
    )
    assert re.search("match +in segments", run("optimize", "chaos").out)


@pytest.mark.parametrize("inputs", [["ids.npz"], ["ids.npy"], ["ids=data.npy"], ["sets"]])
def test_inputs_with_a_models_names_have_to_fit_it(inputs):
    for kind in ("int32", "int64"):
        onnx.save(parse(f"g ({kind}[n] ids) => (y) {{ y = Neg (ids) }}"), f"in/{kind}.onnx")
    Path("sets").mkdir()
    np.savez("ids.npz", ids=np.int64([1]))
    for name in ("ids.npy", "data.npy", "sets/ids.npy"):
        np.save(name, np.int64([1]))
    with pytest.raises(graphpass.InputError, match=r"int32\.onnx: .* is int64\[1\], but"):
        graphpass.check("in", "in", inputs=inputs)


def test_single_arrays_go_to_the_models_that_they_add_up_for():
    onnx.save(parse("g (int64[n] a, int64[n] b) => (y) { y = Add (a, b) }"), "in/two.onnx")
    onnx.save(parse("g (int64[n] a) => (y) { y = Neg (a) }"), "in/one.onnx")
    np.save("ints.npy", np.int64([1]))
    np.save("floats.npy", normal(2, 64))
    settings = Settings(inputs=("a=ints.npy", "b=ints.npy", "floats.npy"))
    own = settings_by_model(Path("in"), models_under(Path("in")), settings)
    assert own[Path("two.onnx")].inputs == settings.inputs[:2]
    assert own[Path("one.onnx")].inputs == settings.inputs[:1]
    assert own[Path("encoder.onnx")].inputs == settings.inputs[2:]
    np.save("ints.npy", np.int32([1]))
    Path("in/one.onnx").unlink()
    with pytest.raises(graphpass.InputError, match=r"two\.onnx: .* is int32"):
        settings_by_model(Path("in"), models_under(Path("in")), settings)
