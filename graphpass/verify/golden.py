"""Stored inputs and outputs, against which later versions of a model or a runtime are checked.

The format is an .npz file. Its array `manifest` is JSON text, which refers to the others by name.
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
from graphpass.verify.branches import Body
from graphpass.verify.compare.difference import Noise
from graphpass.verify.compare.results import numbers
from graphpass.verify.compare.scale import local_sizes, typical_size
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.coverage import ForcedRun
from graphpass.verify.feeds import Case, Origin

_FORMAT, _VERSION = "graphpass.golden", 3


@dataclass(frozen=True)
class GoldenCase:
    case: Case
    outputs: Feed
    noise: dict[str, Noise]
    optimizer_noise: dict[str, Noise] | None


@dataclass(frozen=True)
class Golden:
    cases: list[GoldenCase]
    tolerance: Tolerance
    random_names: set[str | None]
    """The results of the random ops that had draws of their own."""
    forced: list[ForcedRun]
    """The results of the branches that no case takes."""
    seeds_dropout: bool = False
    """Before version 3, a Dropout drew from the CPU provider's own generator."""


def save_golden(golden: Golden, path: Path, sources: list[Path]) -> None:
    arrays: dict[str, Array] = {}

    def encode(data: Any) -> Any:
        if isinstance(data, np.ndarray):
            arrays[key := str(len(arrays))] = data
            return {"array": key}
        if isinstance(data, dict):
            return {"map": [[key, encode(item)] for key, item in data.items()]}
        return [encode(item) for item in data] if isinstance(data, list) else data

    def encode_noise(noise: dict[str, Noise] | None) -> Any:
        return noise and {name: [n.size, sorted(n.unstable)] for name, n in noise.items()}

    outputs = {name for case in golden.cases for name in case.outputs}
    shares = sorted(golden.tolerance.low_precision.items())
    manifest = {
        "format": _FORMAT,
        "version": _VERSION,
        "item_size": golden.tolerance.item_size,
        "saturates": golden.tolerance.saturates,
        "narrow": {name: share for name, share in shares if name in outputs},
        "random_names": sorted(map(str, golden.random_names)),
        "cases": [
            {
                "inputs": encode(c.case.feed),
                "outputs": encode(c.outputs),
                "origin": c.case.origin,
                "noise": encode_noise(c.noise),
                "optimizer_noise": encode_noise(c.optimizer_noise),
            }
            for c in golden.cases
        ],
        "forced": [
            {
                "body": [run.body.result, run.body.attribute],
                "case": [c.case for c in golden.cases].index(run.case),
                "outputs": encode(run.outputs),
                "noise": encode_noise(run.noise),
            }
            for run in golden.forced
        ],
    }
    with staged_file(path, sources) as staged:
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
        tolerance = replace(given, item_size=manifest["item_size"], saturates=manifest["saturates"])
        if manifest["version"] == 1:
            manifest["narrow"] = {}
            for entry in manifest["cases"]:
                _migrate_from_1(entry, decode(entry["outputs"]), tolerance)
        tolerance = replace(tolerance, low_precision=manifest["narrow"])
        cases = [
            GoldenCase(
                Case(f"golden {n}", decode(c["inputs"]), Origin(c["origin"])),
                decode(c["outputs"]),
                _decode_noise(c["noise"]),
                c["optimizer_noise"] and _decode_noise(c["optimizer_noise"]),
            )
            for n, c in enumerate(manifest["cases"], 1)
        ]
        forced = [
            ForcedRun(
                Body(*run["body"]),
                cases[run["case"]].case,
                decode(run["outputs"]),
                _decode_noise(run["noise"]),
            )
            for run in manifest.get("forced", ())
        ]
        random_names = set(manifest["random_names"])
        return Golden(cases, tolerance, random_names, forced, manifest["version"] < 3)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a golden file. Make one with --save-golden") from error


def _decode_noise(stored: dict[str, Any]) -> dict[str, Noise]:
    """The largest error of an element stands in for that of the whole."""
    return {name: Noise(size, frozenset(at), size) for name, (size, at) in stored.items()}


def _migrate_from_1(entry: dict[str, Any], outputs: Feed, tolerance: Tolerance) -> None:
    """Version 1 measured noise against one typical size for a whole output."""
    entry["origin"] = Origin.GIVEN
    for name, result in outputs.items():
        data = numbers(result)
        sizes = np.abs(np.where(np.isfinite(data), data, 0).astype(np.float64))
        floor = tolerance.floor(name, data.dtype)
        ratios = (sizes + max(typical_size(sizes), floor)) / (sizes + local_sizes(sizes, floor))
        for noise in filter(None, (entry["noise"], entry["optimizer_noise"])):
            noise[name] = [noise[name] * float(np.max(ratios, initial=1)), []]
