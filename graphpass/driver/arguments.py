"""Checking and normalizing the arguments that several public functions share."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import onnx_ir as ir

from graphpass.driver.source import LoadOptions, PathLike
from graphpass.errors import InputError, suggestion
from graphpass.frontends.edits import Edits
from graphpass.frontends.pins import Pins
from graphpass.passes.target import Target
from graphpass.pipeline.manager import NamedPass
from graphpass.pipeline.options import OptionValue
from graphpass.pipeline.plugins import Plugin
from graphpass.pipeline.spec import Catalog
from graphpass.pipeline.targets import PORTABLE, TARGETS, target_with_kernels
from graphpass.runtime.setup import PROVIDERS
from graphpass.verify.feeds import InputSource
from graphpass.verify.tolerance import Tolerance

Inputs: TypeAlias = InputSource | Iterable[InputSource]
Shapes: TypeAlias = Mapping[str, Sequence[int | str]]
Bound: TypeAlias = float | Mapping[str, float]
"""One for all outputs, or one for each by name, where "*" stands for the others."""
Progress: TypeAlias = Callable[[str], None]


def no_progress(activity: str) -> None:
    pass


def reading_of(
    inputs: Inputs,
    shapes: Shapes | None,
    dims: Mapping[str, int] | None,
    weights: PathLike | None,
    dtypes: Mapping[str, str] | None,
) -> LoadOptions:
    sources = [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else list(inputs)
    return LoadOptions(Edits(Pins(shapes or {}, dims or {})), weights, dtypes or {}, sources)


def with_edits(
    reading: LoadOptions,
    start_at: str | Iterable[str],
    outputs: str | Iterable[str],
    freeze_initializers: bool,
    trust_dim_names: bool,
    wrt: str | Iterable[str] = (),
) -> LoadOptions:
    starts, ends, sources = (
        [n] if isinstance(n, str) else list(n) for n in (start_at, outputs, wrt)
    )
    edits = Edits(reading.edits.pins, starts, ends, freeze_initializers, trust_dim_names, sources)
    return replace(reading, edits=edits)


def names_of(names: str | Iterable[str]) -> list[str]:
    entries = [names] if isinstance(names, str) else names
    return [name.strip() for entry in entries for name in entry.split(",") if name.strip()]


def known_provider(name: str) -> str:
    if name not in PROVIDERS:
        raise InputError(f"there is no provider {name!r}. {suggestion(name, PROVIDERS)}")
    return name


def target_for(name: str | None, provider: str = "cpu", arch: str | Iterable[str] = ()) -> Target:
    if name is not None and name not in TARGETS:
        raise InputError(f"there is no target {name!r}. {suggestion(name, TARGETS)}")
    default = target_with_kernels(known_provider(provider)) or PORTABLE
    target = default if name is None else TARGETS[name]
    return replace(target, backend=target.backend.for_arches(names_of(arch)))


def steps_of(
    target: Target,
    passes: str | None,
    skip: str | Iterable[str],
    options: Mapping[str, Mapping[str, OptionValue]] | None,
    plugins: Iterable[Plugin],
    opset: int | None = None,
) -> list[NamedPass]:
    pipeline = target.pipeline if passes is None else passes
    if opset is not None:
        pipeline = f"convert-opset{{version={opset}}},{pipeline}"
    return Catalog(plugins).pipeline(pipeline, names_of(skip), options)


def with_bounds(
    tolerance: Tolerance, rtol: Bound | None, atol: Bound | None, model: ir.Model
) -> Tolerance:
    outputs = [value.name or "" for value in model.graph.outputs]

    def by_output(bound: Bound | None) -> dict[str | None, float]:
        bounds = bound if isinstance(bound, Mapping) else {} if bound is None else {"*": bound}
        for name, number in bounds.items():
            if name != "*" and name not in outputs:
                raise InputError(f"there is no output {name!r}. {suggestion(name, outputs)}")
            if not 0 <= number < math.inf:
                raise InputError(f"a tolerance must be finite and not negative, unlike {number}")
        return {None if name == "*" else name: number for name, number in bounds.items()}

    return replace(tolerance, rtol=by_output(rtol), atol=by_output(atol))


def existing_files(paths: Iterable[PathLike]) -> tuple[Path, ...]:
    files = tuple(map(Path, paths))
    for path in files:
        if not path.is_file():
            raise InputError(f"{path}: there is no such file")
    return files
