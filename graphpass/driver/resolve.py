"""Turning settings into the objects that the lower layers take."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from graphpass.driver.settings import Bound, Settings
from graphpass.errors import InputError, suggestion
from graphpass.passes.target import Target
from graphpass.pipeline.manager import NamedPass
from graphpass.pipeline.spec import Catalog
from graphpass.pipeline.targets import target_for, target_name
from graphpass.runtime.setup import SessionSetup
from graphpass.verify.compare.budget import Budget
from graphpass.verify.compare.tolerance import Tolerance

_DEFAULT_ERRORS = {32: None, 16: 0.002, 8: 0.05}
_DEFAULT_IN_FLOAT16 = 0.01
"""Every value is rounded there, and to 11 bits."""


def target_of(settings: Settings) -> Target:
    target = target_for(settings.target, settings.provider, _split(settings.arch))
    if platforms := _split(settings.platform):
        if target.name != "cpu":
            raise InputError("--platform is for the target cpu")
        if settings.library:
            target = replace(target, backend=target.backend.for_platforms(platforms))
    return target.for_gradients() if settings.wrt else target


def pipeline_of(
    settings: Settings, target: Target, catalog: Catalog | None = None
) -> list[NamedPass]:
    text = target.pipeline if settings.passes is None else settings.passes
    if settings.opset is not None:
        text = f"convert-opset{{version={settings.opset}}},{text}"
    catalog = catalog or Catalog(settings.plugins)
    skipped = _split(settings.skip)
    if settings.passes is None and not (settings.drop_padding or settings.ignore_padding):
        skipped += target.on_request
    return catalog.pipeline(text, skipped, settings.options, settings.before, settings.after)


def reference_setup(settings: Settings, model: Path) -> SessionSetup:
    """Say how to run a reference, which is on the CPU."""
    return SessionSetup(model, custom_ops_of(settings))


def candidate_setup(settings: Settings, model: Path | bytes) -> SessionSetup:
    """Say how to run a model on the provider that the user chose."""
    on_cpu = SessionSetup(model, custom_ops_of(settings))
    return replace(on_cpu, provider=settings.provider, tf32=settings.tf32, device=settings.device)


def timing_setup(settings: Settings, model: Path, library: Path | None = None) -> SessionSetup:
    """Say how to run a model that is timed, which is as a user would."""
    setup = candidate_setup(settings, model).with_library(library)
    return replace(setup, optimized=True, threads=settings.threads)


def custom_ops_of(settings: Settings) -> tuple[Path, ...]:
    files = tuple(map(Path, settings.custom_ops))
    for path in files:
        if not path.is_file():
            raise InputError(f"{path}: there is no such file")
    return files


def bounds_of(settings: Settings, model: ir.Model) -> Tolerance:
    """Return a tolerance that holds only the user's own bounds."""
    outputs = [value.name or "" for value in model.graph.outputs]
    rtol, atol = _by_output(settings.rtol, outputs), _by_output(settings.atol, outputs)
    gates = (settings.max_error, settings.min_cosine, settings.top_k)
    max_error, min_cosine, top_k = (_by_output(bound, outputs) for bound in gates)
    if any(not 0 < cosine <= 1 for cosine in min_cosine.values()):
        raise InputError("--min-cosine has to be over 0, and no cosine is over 1")
    if any(k < 1 or k % 1 for k in top_k.values()):
        raise InputError("--top-k takes a whole number, from 1 on")
    if (default := _DEFAULT_ERRORS[settings.precision]) is not None:
        is_portable = target_name(settings.target, settings.provider) == "portable"
        max_error.setdefault(None, _DEFAULT_IN_FLOAT16 if is_portable else default)
    return Tolerance(rtol=rtol, atol=atol, budget=Budget(max_error, min_cosine, top_k))


def _by_output(bound: Bound | None, outputs: list[str]) -> dict[str | None, float]:
    if bound is None:
        return {}
    bounds = bound if isinstance(bound, Mapping) else {"*": bound}
    for name, number in bounds.items():
        if name != "*" and name not in outputs:
            raise InputError(f"there is no output {name!r}. {suggestion(name, outputs)}")
        if not 0 <= number < math.inf:
            raise InputError(f"a tolerance must be finite and not negative, unlike {number}")
    return {None if name == "*" else name: number for name, number in bounds.items()}


def _split(entries: Iterable[str]) -> list[str]:
    return [name.strip() for entry in entries for name in entry.split(",") if name.strip()]
