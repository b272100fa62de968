"""`graphpass.record` saves the inputs of any session, and `--inputs` takes the folder."""

import json
import multiprocessing
import shutil
import stat
import threading
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from helpers import ROOT, normal, parse
from helpers import run_in_process as run

import graphpass
from graphpass.api.record import _Recorder
from graphpass.formats.recording import MAX_SETS, samples_in, start_recording
from graphpass.runtime.listening import Call


def save(path, width=96, name="x"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    text = f"g (float[n,{width}] {name}) => (float[n,96] y) {{ y = MatMul ({name}, w) }}"
    onnx.save(parse(text, w=normal(width, 96) / 10), path)
    return ort.InferenceSession(str(path))


def recorded(folder="calls"):
    return [[dict(np.load(file)) for file in sample.files] for sample in samples_in(Path(folder))]


def test_every_way_of_running_a_session():
    session, rows = save("m.onnx"), [normal(n, 96) for n in range(1, 8)]
    before = dict(vars(ort.InferenceSession)), dict(vars(ort.IOBinding))
    with graphpass.record("calls"):
        expected = session.run(None, {"x": rows[0]})
        session.run(output_names=["y"], input_feed={"x": rows[1].tolist()})
        session.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(rows[2])})
        binding = session.io_binding()
        for bind in (
            lambda: binding.bind_cpu_input("x", rows[3]),
            lambda: binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(rows[4])),
            lambda: binding.bind_input("x", "cpu", 0, np.float32, (6, 96), rows[5].ctypes.data),
        ):
            bind()
            binding.bind_output("y")
            session.run_with_iobinding(binding)
        thread = threading.Thread(target=session.run, args=(None, {"x": rows[6]}))
        thread.start()
        thread.join()
        with pytest.raises(Exception, match="invalid dimensions"):
            session.run(None, {"x": normal(9, 5)})
    assert (dict(vars(ort.InferenceSession)), dict(vars(ort.IOBinding))) == before
    np.testing.assert_array_equal(session.run(None, {"x": rows[0]}), expected)
    (sets,) = recorded()
    for want, got in zip(rows, sorted((own["x"] for own in sets), key=len), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_the_sample_is_bounded_varied_and_private():
    session = save("m.onnx")
    Path("calls").mkdir(mode=0o755)
    for block in range(2):
        with graphpass.record("calls"):
            for call in range(150):
                rows = 300 if (block, call) == (0, 70) else 2
                session.run(None, {"x": normal(rows, 96, seed=call + 150 * block)})
                session.run(None, {"x": np.ones((40, 96), np.float32)})
    (sets,) = recorded()
    assert sorted(len(own["x"]) for own in sets) == [2] * (MAX_SETS - 2) + [40, 300]
    for path in (Path("calls"), *Path("calls").rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_each_model_of_a_folder_gets_its_own_calls():
    names = ["query/model.onnx", "passage/model.onnx", "image.onnx"]
    sessions = [save(f"models/{name}", 128 if name == "image.onnx" else 96) for name in names]
    save("models/unused.onnx", name="other")
    save("models/third/model.onnx")
    with graphpass.record("calls"):
        for rows, session in enumerate(sessions, 3):
            for seed in range(3):
                session.run(None, {"x": normal(rows, session.get_inputs()[0].shape[1], seed=seed)})
    # The models are found by the ends of their paths.
    shutil.move("models", "moved")
    result = graphpass.optimize_folder("moved", precision=8, inputs="calls", measure=False)
    for rows, name in enumerate(names, 3):
        own = result.models[name]
        assert {each.shapes["x"][0] for each in own.check.runs} == {rows}
        assert own.precision.layers[0].bits == 8
    for name in ("unused.onnx", "third/model.onnx"):
        assert result.models[name].precision.layers[0].bits == 16
    assert graphpass.check("moved", "moved.opt", inputs="calls", max_error=0.05).passed
    timed = graphpass.bench(["moved/image.onnx"], inputs="calls", seconds=0, by_op=False)
    assert [each.shapes["x"] for each in timed] == [(5, 128)] * 3

    image, passage_or_query, _ = samples_in(Path("calls"))
    image.files[0].write_text("A damaged set of one model does not matter to the others.")
    for source, name, message in [
        ("query/model.onnx", "model.onnx", "several models that fit"),
        ("query/model.onnx", "copy.onnx", "only the calls of other models"),
        ("unused.onnx", "model.opt.onnx", "no call in calls fits the model"),
    ]:
        shutil.copy(f"moved/{source}", name)
        done = run("check", name, name, "--inputs", "calls")
        assert done.returncode == 2 and message in done.err
    own = str(passage_or_query.folder)
    assert run("check", "copy.onnx", "copy.onnx", "--inputs", own).returncode == 0


def test_a_fork_does_not_wait_for_its_parent():
    recorder, session = _Recorder(Path("calls")), save("m.onnx")
    start_recording(Path("calls"))
    call = Call(session, {"x": normal(2, 96)})
    with recorder._alone():
        child = multiprocessing.get_context("fork").Process(target=lambda: recorder.hear(call)())
        child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0 and len(recorded()[0]) == 1


def test_what_repeats_the_calls_is_as_private_as_they_are():
    with graphpass.record("calls"):
        save("m.onnx").run(None, {"x": normal(2, 96)})
    graphpass.save_golden("m.onnx", "golden.npz", inputs="calls")
    assert stat.S_IMODE(Path("golden.npz").stat().st_mode) == 0o600


def test_a_call_that_cannot_be_saved_runs_all_the_same():
    model = parse("g (seq(float[2]) s) => (int64 n) { n = SequenceLength (s) }")
    session = ort.InferenceSession(model.SerializeToString())
    with pytest.warns(UserWarning, match="'s' is not a tensor"), graphpass.record("calls"):
        with warnings.catch_warnings(action="error"):
            assert session.run(None, {"s": [normal(2)] * 3}) == [3]
        assert not recorded()
    session = save("m.onnx")
    with pytest.warns(UserWarning, match="not recorded"), graphpass.record("calls"):
        shutil.rmtree("calls")
        assert session.run(None, {"x": normal(2, 96)})[0].shape == (2, 96)


def test_folders_that_cannot_be_used():
    save("own/m.onnx")
    with pytest.raises(graphpass.InputError, match="has other files"), graphpass.record("own"):
        pass
    with pytest.warns(UserWarning, match="no session was seen"), graphpass.record("calls"):
        pass
    for contents, message in [
        ({"version": 1}, "holds no inputs"),
        ({"version": 2}, "a newer graphpass"),
        ([1], "damaged"),
    ]:
        Path("calls/recording.json").write_text(json.dumps(contents))
        with pytest.raises(graphpass.InputError, match=message):
            graphpass.optimize("own/m.onnx", inputs="calls")


def test_a_recording_of_version_1():
    save("m.onnx")
    folder = ROOT / "tests/data/released/recording-1"
    runs = graphpass.check("m.onnx", "m.onnx", inputs=folder).runs
    assert {each.shapes["x"] for each in runs} == {(1, 96), (2, 96)}
