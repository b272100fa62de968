"""Stored inputs and outputs, against which later versions of a model or a runtime are checked.

Format 1 is an .npz file. Its array `manifest` is JSON text, which refers to the others by name.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphpass.errors import InputError
from graphpass.formats.arrays import read_arrays, write_arrays
from graphpass.formats.staging import staged_file
from graphpass.graph.constants import Array
from graphpass.runtime.setup import Feed
from graphpass.verify.feeds import Case
from graphpass.verify.tolerance import Tolerance

_FORMAT, _VERSION = "graphpass.golden", 1


@dataclass(frozen=True)
class GoldenCase:
    case: Case
    outputs: Feed
    noise: dict[str, float]
    optimizer_noise: dict[str, float] | None


@dataclass(frozen=True)
class Golden:
    cases: list[GoldenCase]
    tolerance: Tolerance
    random_names: set[str | None]
    """The results of the random ops that had draws of their own."""


def save_golden(golden: Golden, path: Path) -> None:
    arrays: dict[str, Array] = {}

    def encode(data: Any) -> Any:
        if isinstance(data, np.ndarray):
            arrays[key := str(len(arrays))] = data
            return {"array": key}
        if isinstance(data, dict):
            return {"map": [[key, encode(item)] for key, item in data.items()]}
        return [encode(item) for item in data] if isinstance(data, list) else data

    manifest = {
        "format": _FORMAT,
        "version": _VERSION,
        "item_size": golden.tolerance.item_size,
        "saturates": golden.tolerance.saturates,
        "random_names": sorted(map(str, golden.random_names)),
        "cases": [
            {
                "inputs": encode(c.case.feed),
                "outputs": encode(c.outputs),
                "noise": c.noise,
                "optimizer_noise": c.optimizer_noise,
            }
            for c in golden.cases
        ],
    }
    with staged_file(path) as staged:
        write_arrays(staged, {"manifest": np.array(json.dumps(manifest)), **arrays})


def is_golden(path: Path) -> bool:
    try:
        load_golden(path, Tolerance())
    except InputError:
        return False
    return True


def load_golden(path: Path, given: Tolerance) -> Golden:
    """`given` holds the user's own bounds."""
    contents = read_arrays(path)
    arrays = contents if isinstance(contents, dict) else {}

    def decode(data: Any) -> Any:
        if isinstance(data, dict) and "array" in data:
            array = arrays[data["array"]]
            return array.astype(object) if array.dtype.kind == "U" else array
        if isinstance(data, dict):
            return {key: decode(item) for key, item in data["map"]}
        return [decode(item) for item in data] if isinstance(data, list) else data

    try:
        manifest = json.loads(str(arrays["manifest"]))
        if manifest["format"] != _FORMAT:
            raise ValueError(manifest["format"])
        if manifest["version"] > _VERSION:
            raise InputError(f"{path} was saved by a newer graphpass. Upgrade to read it")
        cases = [
            GoldenCase(
                Case(f"golden {n}", decode(c["inputs"])),
                decode(c["outputs"]),
                c["noise"],
                c["optimizer_noise"],
            )
            for n, c in enumerate(manifest["cases"], 1)
        ]
        tolerance = replace(given, item_size=manifest["item_size"], saturates=manifest["saturates"])
        return Golden(cases, tolerance, set(manifest["random_names"]))
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a golden file. Make one with --save-golden") from error
