"""Timing other ways through the pipeline on the user's machine, and keeping the fastest."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphpass.driver import speed
from graphpass.driver.bench import typical_cases
from graphpass.driver.compilation import Compilation
from graphpass.driver.resolve import timing_setup
from graphpass.driver.scratch import new_folder
from graphpass.errors import InputError, RunError
from graphpass.formats.save import save_model
from graphpass.graph.walk import all_nodes
from graphpass.passes.base import Context, Pass
from graphpass.pipeline.manager import NamedPass, run_pipeline
from graphpass.pipeline.targets import PORTABLE
from graphpass.runtime.sessions import Session
from graphpass.runtime.setup import Feed, SessionSetup


@dataclass(frozen=True)
class _Variation:
    """One change to a pipeline."""

    name: str
    options: dict[str, Any] | None
    """The options that the pass of this name gets. None leaves it out."""

    def __str__(self) -> str:
        if self.options is None:
            return f"skipping {self.name}"
        options = ",".join(f"{key}={str(value).lower()}" for key, value in self.options.items())
        return f"{self.name}{{{options}}}"

    def apply(self, pipeline: Sequence[NamedPass]) -> list[NamedPass]:
        varied = []
        for entry in pipeline:
            if entry.name != self.name:
                varied.append(entry)
            elif self.options is not None:
                action = type(entry.action)(**vars(entry.action) | self.options)
                varied.append(replace(entry, action=action))
        return varied


class Tuner:
    def __init__(self, job: Compilation) -> None:
        settings, target = job.settings, job.target
        has_library = settings.library and target.has_kernels
        if not has_library or settings.provider != target.backend.provider:
            raise InputError("only a model with a kernel library for its provider can be tuned")
        self._job = job
        self._tried: set[str] = set()

    def fastest(self) -> tuple[list[NamedPass], list[str]]:
        """Try one change at a time, and keep it if it is faster. Also return which were kept."""
        job = self._job
        setup = timing_setup(job.settings, job.source.path)
        cases = job.cases or typical_cases(job.original, setup, job.settings.seed)
        feeds = [case.feed for case in cases]
        best, changes = list(job.pipeline), list[str]()
        current = self._build(best)
        assert current is not None
        for variation in [*_variations(job.pipeline), None]:
            if variation is None:  # the last attempt undoes all the others
                varied, labels = _left_to_runtime(best), ["leaving it to onnxruntime"]
            else:
                varied, labels = variation.apply(best), [*changes, str(variation)]
            job.settings.progress(f"tuning: {labels[-1]}")
            if varied == best or (new := self._build(varied)) is None:
                continue
            if self._is_faster(new, current, feeds):
                best, changes = varied, labels
                current, new = new, current
            assert isinstance(new.model, Path)
            shutil.rmtree(new.model.parent)
        return best, changes

    def _is_faster(self, new: SessionSetup, old: SessionSetup, feeds: Sequence[Feed]) -> bool:
        try:
            with Session(old) as session, Session(new) as rival:
                return speed.clear_slowdown(session, rival, feeds) is not None
        except RunError as error:
            raise InputError(f"{self._job.source.label} cannot be tuned: {error}") from error

    def _build(self, pipeline: Sequence[NamedPass]) -> SessionSetup | None:
        """Return None if the pipeline gives a model that has been timed already."""
        context = Context(self._job.source.load(), self._job.target)
        run_pipeline(context, pipeline)
        if (outline := repr([node.op_type for node in all_nodes(context.model)])) in self._tried:
            return None
        self._tried.add(outline)
        folder = new_folder(self._job.scratch)
        save_model(context.model, folder / "tuned.onnx")
        library = self._job.builder.for_pipeline(context.kernels)
        return timing_setup(self._job.settings, folder / "tuned.onnx", library)


def _variations(pipeline: Sequence[NamedPass]) -> list[_Variation]:
    """Collect the alternatives that the passes list. Other options come before leaving one out."""
    found = []
    for entry in pipeline:
        if not isinstance(entry.action, Pass):
            continue
        for other in entry.action.alternatives():
            if other is None:
                found.append(_Variation(entry.name, None))
            elif other != entry.action:
                own = vars(entry.action)
                changed = {key: value for key, value in vars(other).items() if value != own[key]}
                found.append(_Variation(entry.name, changed))
    return sorted(found, key=lambda variation: variation.options is None)


def _left_to_runtime(pipeline: Sequence[NamedPass]) -> list[NamedPass]:
    kept = {*PORTABLE.pipeline.split(","), "convert-opset"}
    return [entry for entry in pipeline if entry.name in kept or entry.is_custom]
