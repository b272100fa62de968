"""Timing other ways through the pipeline on the user's machine, and keeping the fastest."""

from __future__ import annotations

import shutil
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphpass.api.arguments import Progress
from graphpass.api.source import Source
from graphpass.errors import InputError, RunError
from graphpass.formats.save import save_model
from graphpass.graph.walk import all_nodes
from graphpass.passes.base import Context
from graphpass.passes.target import Target
from graphpass.pipeline.manager import run_pass
from graphpass.pipeline.plugins import CustomPass
from graphpass.pipeline.spec import Step
from graphpass.pipeline.targets import PORTABLE
from graphpass.runtime.sessions import time_setups
from graphpass.runtime.setup import Feed, Setup

_SECONDS, _MIN_ROUNDS = 2.0, 7
_CLEARLY_FASTER = 1.02

_ALTERNATIVES: list[tuple[str, dict[str, Any] | None]] = [
    ("pack-conv", {"images": True}),
    ("pack-conv", {"images": False}),
    ("pack-conv", {"winograd": False}),
    ("pack-conv", {"winograd": True}),
    ("batchmm", {"min_side": 2, "min_tree": 2}),
    ("batchmm", None),
    ("pack-conv", None),
    ("pack-matmul", None),
    ("attention", None),
    ("fuse", None),
]
"""A pass with other options, or with None, left out."""


class Tuner:
    def __init__(
        self, source: Source, target: Target, setup: Setup, scratch: Path, progress: Progress
    ) -> None:
        self._source, self._target, self._setup = source, target, setup
        self._scratch, self._progress = scratch, progress
        self._tried: set[str] = set()

    def fastest(self, steps: Sequence[Step], feeds: Sequence[Feed]) -> tuple[list[Step], list[str]]:
        """One change at a time is tried, and kept if it is faster. Return which were."""
        best, changes = list(steps), list[str]()
        champion = self._build(best)
        assert champion is not None
        for name, options in [*_ALTERNATIVES, (None, None)]:
            label = _label(name, options)
            self._progress(f"tuning: {label}")
            varied = _left_to_runtime(best) if name is None else _varied(best, name, options)
            if varied == best or (challenger := self._build(varied)) is None:
                continue
            if self._speedup(champion, challenger, feeds) > _CLEARLY_FASTER:
                best, champion, challenger = varied, challenger, champion
                changes = [*changes, label] if name else [label]
            assert isinstance(challenger.model, Path)
            shutil.rmtree(challenger.model.parent)
        return best, changes

    def _build(self, steps: Sequence[Step]) -> Setup | None:
        """None if these steps give a model that has been timed already."""
        context = Context(self._source.load(), self._target)
        for step in steps:
            run_pass(context, step)
        if (outline := repr([node.op_type for node in all_nodes(context.model)])) in self._tried:
            return None
        self._tried.add(outline)
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        save_model(context.model, folder / "model.onnx")
        libraries = self._setup.libraries
        if context.kernels:
            self._target.backend.build(context.kernels, folder / "model.so")
            libraries = (*libraries, self._target.backend.loadable(folder / "model.so"))
        return replace(self._setup, model=folder / "model.onnx", libraries=libraries)

    def _speedup(self, champion: Setup, challenger: Setup, feeds: Sequence[Feed]) -> float:
        """The geometric mean over the inputs."""
        ratios = []
        for feed in feeds:
            try:
                old, new = time_setups([champion, challenger], feed, _SECONDS, _MIN_ROUNDS)
            except RunError as error:
                raise InputError(f"{self._source.label} cannot be tuned: {error}") from error
            ratios.append(new.speedup_over(old))
        return statistics.geometric_mean(ratios)


def _varied(steps: Sequence[Step], name: str, options: dict[str, Any] | None) -> list[Step]:
    if options is None:
        return [step for step in steps if step.name != name]
    return [
        Step(name, type(step.action)(**vars(step.action) | options)) if step.name == name else step
        for step in steps
    ]


def _left_to_runtime(steps: Sequence[Step]) -> list[Step]:
    kept = {*PORTABLE.pipeline.split(","), "convert-opset"}
    return [step for step in steps if step.name in kept or isinstance(step.action, CustomPass)]


def _label(name: str | None, options: dict[str, Any] | None) -> str:
    if name is None:
        return "leaving it to onnxruntime"
    settings = ",".join(f"{key}={str(value).lower()}" for key, value in (options or {}).items())
    return f"{name}{{{settings}}}" if settings else f"skipping {name}"
