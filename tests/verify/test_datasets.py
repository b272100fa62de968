"""Each array in the user's files reaches the value that it is for."""

import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import parse

from graphpass import InputError
from graphpass.verify.datasets import Side, read_sets

KERAS = ["input_1", "input_2"]


def read(sources, names, kind="input"):
    values = ", ".join(f'float "{name}"' for name in names)
    inputs, outputs = (values, "float other") if kind == "input" else ("float other", values)
    model = ir.from_proto(parse(f"g ({inputs}) => ({outputs}) {{}}"))
    side = Side("input", model) if kind == "input" else Side("output", model)
    return [{n: int(data) for n, data in feed.items()} for _, feed in read_sets(sources, side)]


def save(path, number):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".pb"):
        onnx.save_tensor(onnx.numpy_helper.from_array(np.array(number)), path)
    else:
        np.save(path, number)
    return path


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (KERAS, KERAS),
        (KERAS, ["input_0", "input_1"]),
        (["b", "a"], ["input_0", "input_1"]),
        (["input_1", "input_0"], ["input_1", "input_0"]),
    ],
)
@pytest.mark.parametrize("suffix", [".npy", ".pb"])
def test_files_go_by_name_unless_they_count_from_zero(names, labels, suffix):
    files = [save(f"data/{label}{suffix}", number) for number, label in enumerate(labels)]
    for sources in (files, files[::-1], ["data"]):
        assert read(sources, names) == [{names[0]: 0, names[1]: 1}]


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (KERAS, KERAS),
        (KERAS, ["input_0", "input_1"]),
        (["b", "a"], ["0", "1"]),
        (["1", "0"], ["1", "0"]),
        (["x", "input_2", "input_1"], ["arr_0", "input_2", "input_1"]),
    ],
)
def test_keys_go_by_name_unless_they_count_from_zero(names, keys):
    np.savez("x.npz", **{key: number for number, key in enumerate(keys)})
    assert read(["x.npz"], names) == [{name: number for number, name in enumerate(names)}]


@pytest.mark.parametrize("suffix", [".npy", ".pb"])
def test_outputs_that_count_from_one_go_in_order(suffix):
    files = [save(f"{number}{suffix}", number) for number in (1, 2)]
    assert read(files, ["b", "a"], "output") == [{"b": 1, "a": 2}]


def test_a_given_name_wins():
    np.savez("one.npz", anything=1)
    np.savez("two.npz", a=5, b=2)
    assert read(["a=one.npz", "b=two.npz"], ["a", "b"]) == [{"a": 1, "b": 2}]
    onnx.save_tensor(onnx.numpy_helper.from_array(np.array(3), "a"), "input_0.pb")
    assert read(["b=input_0.pb"], ["a", "b"]) == [{"b": 3}]


def test_an_archive_beside_the_sets_is_not_one():
    save("data/test_data_set_0/input_0.pb", 7)
    Path("data/test_data_set_0.zip").touch()
    assert read(["data"], ["a"]) == [{"a": 7}]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("twice.npz", "twice.npz holds two arrays for 'a'"),
        ("b=twice.npz", "holds 2 arrays, and none is called 'b'"),
        ("outputs.npz", "holds no input of the model, only other"),
        ("x.pt", "x.pt was written by torch.save"),
        (np.zeros(2), "not of the type ndarray"),
    ],
)
def test_clear_errors(source, message):
    np.savez("twice.npz", 1, a=2)
    np.savez("outputs.npz", other=1)
    with zipfile.ZipFile("x.pt", "w") as archive:
        archive.writestr("x/data.pkl", b"\x80\x02")
    with pytest.raises(InputError, match=message):
        read([source], ["a", "b"])
