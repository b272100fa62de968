"""A model as the check sees it: a graph to read, and a file to run."""

from __future__ import annotations

import tempfile
from collections.abc import Container
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from graphpass.errors import InputError, RunError
from graphpass.formats.save import save_model
from graphpass.graph.domains import is_group_domain
from graphpass.graph.walk import subgraphs
from graphpass.runtime.sessions import Session
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.verify.branches import Branches
from graphpass.verify.draws import ONLY_ON_THE_CPU, fix_draws, random_names
from graphpass.verify.feeds import Case
from graphpass.verify.fragments import Cutter


class ModelUnderTest(AbstractContextManager["ModelUnderTest"]):
    """`setup` names the binary file of `model`, which the subject takes over and may alter."""

    def __init__(self, label: str, setup: SessionSetup, model: ir.Model, scratch: Path) -> None:
        assert isinstance(setup.model, Path)
        self.label, self.path, self.setup, self.model = label, setup.model, setup, model
        self.scratch = Path(tempfile.mkdtemp(dir=scratch))
        self.has_fixed_draws = False
        self._is_seeded = False
        self._session: Session | None = None

    def __exit__(self, *exception: object) -> None:
        self.close()

    def fix_draws(self, paired: Container[str | None], seeds_dropout: bool = False) -> None:
        was_fixed, self.has_fixed_draws = self.has_fixed_draws, True
        if was_fixed or not random_names(self.model):
            return
        seeded = fix_draws(self.model, paired, seeds_dropout)
        if self.setup.provider != "cpu" and (differing := seeded - ONLY_ON_THE_CPU):
            way_out = (
                "Save the golden file again" if seeds_dropout else "Convert it with --opset 11"
            )
            raise InputError(
                f"{self.label}: its {min(differing)} draws otherwise on CUDA than on the CPU, "
                f"so the two cannot be compared. {way_out}"
            )
        self._is_seeded = bool(seeded)
        self.path = self.scratch / "fixed-draws.onnx"
        save_model(self.model, self.path)
        self.setup = replace(self.setup, model=self.path)

    @cached_property
    def has_bodies(self) -> bool:
        """Whether it has a branch or a loop. A group's count as its kernel, and always run."""
        functions = (
            f.graph for f in self.model.functions.values() if not is_group_domain(f.domain)
        )
        return any(subgraphs(node) for graph in (self.model.graph, *functions) for node in graph)

    @cached_property
    def branches(self) -> Branches:
        return Branches(self.setup, self.scratch)

    @cached_property
    def cutter(self) -> Cutter:
        return Cutter(self.model)

    def session(self, setup: SessionSetup | None = None) -> Session:
        """Only the latest session is kept, because each holds a copy of the weights."""
        session = Session(setup or self.setup)
        if self._session is None or self._session.setup != session.setup or self._is_seeded:
            self.close()
            self._session = session
        return self._session

    def run(self, feed: Feed, setup: SessionSetup | None = None, is_bounded: bool = False) -> Feed:
        return self.session(setup).run(feed, is_bounded)

    def run_given(self, case: Case) -> Feed:
        """The user has given the inputs, so a failure is an `InputError`."""
        try:
            return self.run(case.feed)
        except RunError as error:
            raise InputError(f"{self.label} does not run on {case.label}: {error}") from error

    def close(self) -> None:
        if self._session is not None:
            self._session.close()
