"""Stored inputs and outputs, against which later versions of a model or a runtime are checked.

The format is an .npz file. Its array `manifest` is JSON text, which refers to the others by name.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from graphpass.errors import InputError
from graphpass.formats.arrays import read_arrays, read_with_manifest, stored_format
from graphpass.graph.constants import Array
from graphpass.runtime.setup import Feed
from graphpass.verify.branches import Body
from graphpass.verify.compare.difference import Noise
from graphpass.verify.compare.noise import NoiseMeter
from graphpass.verify.compare.perturb import MAX_PROBES
from graphpass.verify.compare.results import numbers
from graphpass.verify.compare.scale import local_sizes, typical_size
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.coverage import ForcedRun, untried
from graphpass.verify.feeds import Case, Origin, conform
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.reference import LiveReference, Reference

_FORMAT, _VERSION = "graphpass.golden", 4
_VERSION_FOR_ONE_MODEL = 3
"""Version 4 adds only `models`, which has a manifest of version 3 for each model of a folder."""

Manifest: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Golden:
    path: Path
    manifest: Manifest
    arrays: Mapping[str, Array]

    @property
    def models(self) -> dict[Path, Golden] | None:
        """Return the part for each model by its path, if the file is for a folder."""
        if not isinstance(models := self.manifest.get("models"), dict):
            return None
        return {Path(name): replace(self, manifest=own) for name, own in models.items()}


def is_golden(path: Path) -> bool:
    return stored_format(path) == _FORMAT


def read_golden(path: Path) -> Golden:
    if not is_golden(path):
        read_arrays(path)  # This says what is wrong with a file that is missing or damaged.
        raise _not_golden(path)
    try:
        return Golden(path, *read_with_manifest(path, _VERSION))
    except (LookupError, TypeError) as error:
        raise _not_golden(path) from error


def _not_golden(path: Path) -> InputError:
    return InputError(f"{path} is not a golden file. Make one with --save-golden")


def folder_manifest(models: Mapping[Path, Manifest]) -> Manifest:
    by_name = {path.as_posix(): manifest for path, manifest in models.items()}
    return {"format": _FORMAT, "version": _VERSION, "models": by_name}


def golden_manifest(reference: LiveReference, arrays: dict[str, Array]) -> Manifest:
    """Add what it refers to to `arrays`. Raises `RunError` if the reference runs on no inputs."""
    reference.subject.fix_draws(reference.random_names)
    expected, tolerance = reference.expected, reference.tolerance

    def encode(data: Any) -> Any:
        if isinstance(data, np.ndarray):
            arrays[key := str(len(arrays))] = data
            return {"array": key}
        if isinstance(data, dict):
            return {"map": [[key, encode(item)] for key, item in data.items()]}
        return [encode(item) for item in data] if isinstance(data, list) else data

    def encode_noise(noise: dict[str, Noise] | None) -> Any:
        return noise and {name: [n.size, sorted(n.unstable)] for name, n in noise.items()}

    outputs = {name for results in expected.values() for name in results}
    shares = sorted(tolerance.low_precision.items())
    return {
        "format": _FORMAT,
        "version": _VERSION_FOR_ONE_MODEL,
        "item_size": tolerance.item_size,
        "saturates": tolerance.saturates,
        "narrow": {name: share for name, share in shares if name in outputs},
        "random_names": sorted(map(str, reference.random_names)),
        "cases": [
            {
                "inputs": encode(case.feed),
                "outputs": encode(results),
                "origin": case.origin,
                "noise": encode_noise(reference.noise(case, MAX_PROBES)),
                "optimizer_noise": encode_noise(reference.optimizer_noise(case)),
            }
            for case, results in expected.items()
        ],
        "forced": [
            {
                "body": [run.body.result, run.body.attribute],
                "case": list(expected).index(run.case),
                "outputs": encode(run.outputs),
                "noise": encode_noise(run.noise),
            }
            # No case takes these branches.
            for body, reaching in untried(reference.subject, list(expected))
            for run in reference.forced(body, reaching)
        ],
    }


class GoldenReference(Reference):
    def __init__(
        self, golden: Golden, given: Tolerance, in_tf32: ModelUnderTest | None = None
    ) -> None:
        """`given` holds the user's own bounds.

        The stored noise is that of float32. A model that runs in TF32 adds its own to it.
        """
        if golden.models is not None:
            raise InputError(f"{golden.path} was saved for a folder. Check that, and not one model")
        self._arrays = golden.arrays
        try:
            self._read(golden.manifest, given)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise _not_golden(golden.path) from error
        self._meter = None
        if in_tf32 is not None:
            self.tolerance = self.tolerance.in_tf32(in_tf32.model)
            in_tf32.fix_draws(self._random_names, self._seeds_dropout)
            self._meter = NoiseMeter(in_tf32, self.tolerance)

    def _read(self, manifest: dict[str, Any], given: Tolerance) -> None:
        tolerance = replace(given, item_size=manifest["item_size"], saturates=manifest["saturates"])
        if manifest["version"] == 1:
            manifest["narrow"] = {}
            for entry in manifest["cases"]:
                _migrate_from_1(entry, self._decode(entry["outputs"]), tolerance)
        self.tolerance = replace(tolerance, low_precision=manifest["narrow"])
        self._random_names = set(manifest["random_names"])
        # Before version 3, a Dropout drew from the CPU provider's own generator.
        self._seeds_dropout = manifest["version"] < 3
        self._expected, self._noise, self._optimizer_noise = {}, {}, {}
        for number, entry in enumerate(manifest["cases"], 1):
            case = Case(f"golden {number}", self._decode(entry["inputs"]), Origin(entry["origin"]))
            self._expected[case] = self._decode(entry["outputs"])
            self._noise[case] = _decode_noise(entry["noise"])
            if entry["optimizer_noise"] is not None:
                self._optimizer_noise[case] = _decode_noise(entry["optimizer_noise"])
        self._forced = []
        for run in manifest.get("forced", ()):
            case, outputs = list(self._expected)[run["case"]], self._decode(run["outputs"])
            body, noise = Body(*run["body"]), _decode_noise(run["noise"])
            self._forced.append(ForcedRun(body, case, outputs, noise))

    def _decode(self, data: Any) -> Any:
        if isinstance(data, dict) and "array" in data:
            array = self._arrays[data["array"]]
            return array.astype(object) if array.dtype.kind == "U" else array
        if isinstance(data, dict):
            return {key: self._decode(item) for key, item in data["map"]}
        return [self._decode(item) for item in data] if isinstance(data, list) else data

    def meet(self, candidate: ModelUnderTest) -> list[str]:
        candidate.fix_draws(self._random_names, self._seeds_dropout)
        try:
            for case in self._expected:
                conform(case, candidate.model)
        except InputError as error:
            return [str(error)]
        stored = {name for outputs in self._expected.values() for name in outputs}
        declared = {value.name or "" for value in candidate.model.graph.outputs}
        return [
            *(f"the output {name!r} is missing" for name in sorted(stored - declared)),
            *(f"the output {name!r} is new" for name in sorted(declared - stored)),
        ]

    @property
    def expected(self) -> dict[Case, Feed]:
        return self._expected

    def noise(self, case: Case, probes: int) -> dict[str, Noise]:
        own = self._meter.measure(case, probes) if self._meter else {}
        return {name: noise | own.get(name, Noise()) for name, noise in self._noise[case].items()}

    def optimizer_noise(self, case: Case) -> dict[str, Noise] | None:
        return self._optimizer_noise.get(case)

    def forced(self, body: Body, cases: Sequence[Case]) -> list[ForcedRun]:
        return [run for run in self._forced if run.body == body]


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
