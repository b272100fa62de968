"""The steps that `optimize` and `grad` share: open, run the passes, stage, and publish."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from graphpass.driver import resolve
from graphpass.driver.build import Contents, LibraryBuilder, Shipment
from graphpass.driver.claims import refuse_if_needed
from graphpass.driver.destination import Destination
from graphpass.driver.job import Job, ModelLike
from graphpass.driver.providers import place_reference, require_provider
from graphpass.driver.scratch import is_path_for_runtime, new_folder
from graphpass.driver.settings import Settings
from graphpass.errors import InputError
from graphpass.formats.load import load_model
from graphpass.formats.save import save_model
from graphpass.formats.text.save import save_text
from graphpass.graph.domains import is_group_domain, move_to_own_domain
from graphpass.graph.walk import nested_nodes
from graphpass.kernels.loop import Kernel
from graphpass.libraries.cache import allows_execution
from graphpass.libraries.lookup import cpu_only_note
from graphpass.libraries.manifest import has_kernels_for
from graphpass.passes.base import Context
from graphpass.pipeline.manager import NamedPass, PassRecord, run_pipeline
from graphpass.runtime.engine import why_not_runnable
from graphpass.runtime.versions import require_support
from graphpass.verify.compare.tolerance import Tolerance, tolerance_for
from graphpass.verify.feeds import read_cases
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.reference import LiveReference

GROUP = "(fusion group)"


@dataclass(frozen=True, kw_only=True)
class StagedModel:
    """A finished model that waits in a staging folder."""

    destination: Destination
    files: tuple[Path, ...]
    """The data file if there is one, and then the model itself."""
    ops: dict[str, int]
    kernels: Mapping[str, Kernel]
    """The kernels that the model's library is to hold."""
    domain: str | None
    """The domain of the groups, if the model gets a library."""
    runnable: Path
    """A binary copy, if onnxruntime cannot open the staged model. Otherwise it is that one."""
    loadable: Path | None = None
    """The library, if the model is to be checked and the library runs on this machine."""

    @property
    def contents(self) -> Contents:
        return {} if self.domain is None else {self.domain: self.kernels}


class Compilation(Job):
    """One model on its way from the user's file to the outputs."""

    def __init__(self, given: ModelLike, settings: Settings) -> None:
        super().__init__(settings)
        self.target = resolve.target_of(settings)
        self.pipeline = resolve.pipeline_of(settings, self.target)
        resolve.custom_ops_of(settings)  # a missing file fails before the work, and not after
        if settings.check or settings.tune:
            require_provider(settings)

        settings.progress("loading")
        self.source, self.original = self.open(given)
        if settings.check or (self.pipeline and settings.opset is None):
            require_support(self.original, self.source.label)
        self.cases = read_cases(settings.inputs, self.original, self.source.origin)
        self.bounds = resolve.bounds_of(settings, self.original)

    @functools.cached_property
    def builder(self) -> LibraryBuilder:
        return LibraryBuilder(self.target.backend, self.scratch, self.settings.progress, self.notes)

    @functools.cached_property
    def original(self) -> ir.Model:
        """The original is loaded anew once the passes have taken it."""
        return self.source.load()

    def run_passes(self, pipeline: Sequence[NamedPass]) -> tuple[Context, tuple[PassRecord, ...]]:
        context = Context(self.original, self.target)
        del self.original  # The passes work in place.
        return context, run_pipeline(context, pipeline, self.settings.progress)

    def stage(
        self,
        model: ir.Model,
        kernels: Mapping[str, Kernel],
        destination: Destination,
        staging: Path,
    ) -> StagedModel:
        """Write a model, and build the library with which it is checked."""
        self.settings.progress("writing")
        domain = None
        if kernels:
            self.target.backend.finish(model)
            domain = move_to_own_domain(model, kernels)
        files, runnable = self._save(model, destination, staging)
        for new in files[:-1]:
            refuse_if_needed(destination.model.with_name(new.name), new, [destination.model])
        staged = StagedModel(
            destination=destination,
            files=tuple(files),
            ops=op_counts(model),
            kernels=kernels,
            domain=domain if self.settings.library else None,
            runnable=runnable,
        )
        return replace(staged, loadable=self._to_check(staged)) if self.settings.check else staged

    def ship(self, staged: StagedModel) -> tuple[list[Path], Shipment]:
        """Build a model's libraries beside it, and see that they may replace what is there."""
        model = staged.destination.model
        files, shipment = self.builder.to_ship(
            staged.contents, staged.files[-1], model.parent, self.settings.check
        )
        for library in files:
            refuse_if_needed(path := model.with_name(library.name), library, [model])
            if path == shipment.library and not has_kernels_for(library, self.settings.provider):
                self.notes.append(cpu_only_note(path))
            if path == shipment.library and not allows_execution(library):
                problem = "cannot be loaded where it is, as its folder is mounted noexec"
                self.notes.append(f"{path} {problem}")
        return files, shipment

    def subject(self, label: str, path: Path, library: Path | None = None) -> ModelUnderTest:
        """Open a model that the passes have made, on the provider that the user chose."""
        setup = resolve.candidate_setup(self.settings, path).with_library(library)
        return ModelUnderTest(label, setup, load_model(path), self.scratch)

    @contextlib.contextmanager
    def reference(self, bounds: Tolerance | None = None) -> Iterator[LiveReference]:
        """Open the original model for a check."""
        settings, model = self.settings, self.source.load()
        tolerance = tolerance_for(model, bounds or self.bounds, settings.tf32)
        setup = resolve.reference_setup(settings, self.source.path)
        with ModelUnderTest(self.source.label, setup, model, self.scratch) as original:
            place_reference(original, settings, self.notes)
            yield LiveReference(original, self.cases, tolerance, settings.seed)

    def _save(
        self, model: ir.Model, destination: Destination, staging: Path
    ) -> tuple[list[Path], Path]:
        path, external = staging / destination.model.name, self.settings.external_data
        try:
            if destination.is_text:
                files = [save_text(model, path)]
            else:
                files = save_model(model, path, external)
        except ir.serde.SerdeError as error:
            if path.name.isprintable():
                raise
            problem = "ONNX can refer to a data file only by a name in UTF-8"
            raise InputError(f"cannot write {destination.data}: {problem}") from error
        runs_in_place = not destination.is_text and is_path_for_runtime(path)
        if runs_in_place or not self.settings.check:
            return files, path
        copy = new_folder(self.scratch) / "optimized.onnx"
        save_model(model, copy, external)
        return files, copy

    def _to_check(self, staged: StagedModel) -> Path | None:
        library = self.builder.to_run(staged.contents)
        if library is None or (obstacle := why_not_runnable(library)) is None:
            return library
        problem = f"the kernels were built but not run, as {staged.destination.library} {obstacle}"
        if self.settings.strict:
            raise InputError(f"{problem}. Nothing was written")
        self.notes.append(problem)
        return None


def op_counts(model: ir.Model) -> dict[str, int]:
    nodes = nested_nodes(model.graph)
    counts = Counter(GROUP if is_group_domain(node.domain) else node.op_type for node in nodes)
    return dict(counts.most_common())
