"""The steps that `optimize` and `grad` share: open, run the passes, stage, and publish."""

from __future__ import annotations

import contextlib
import functools
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from graphpass.backends.cpu.ort.stagger import stagger_unpacking
from graphpass.backends.cuda.build import has_kernels_for
from graphpass.driver import resolve
from graphpass.driver.claims import FileClaims, refuse_if_needed
from graphpass.driver.destination import Destination
from graphpass.driver.libraries import build_or_note, cpu_only_note, loadable_copy, platforms_of
from graphpass.driver.providers import place_reference, require_provider
from graphpass.driver.scratch import is_path_for_runtime, new_folder
from graphpass.driver.settings import Settings
from graphpass.driver.source import ModelLike, open_source
from graphpass.errors import InputError
from graphpass.formats.save import save_model
from graphpass.formats.staging import publish
from graphpass.formats.text.save import save_text
from graphpass.graph.domains import is_group_domain, move_to_own_domain, qualified
from graphpass.graph.scope import GROUP_DOMAIN
from graphpass.graph.walk import nested_graphs
from graphpass.kernels.loop import Kernel
from graphpass.passes.base import Context
from graphpass.pipeline.manager import PassRecord, run_pipeline
from graphpass.runtime.engine import why_not_runnable
from graphpass.runtime.setup import SessionSetup
from graphpass.runtime.versions import require_support
from graphpass.verify.compare.tolerance import tolerance_for
from graphpass.verify.feeds import read_cases
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.reference import LiveReference

GROUP = "(fusion group)"


@dataclass(frozen=True, kw_only=True)
class StagedModel:
    """A finished model that waits in a staging folder."""

    destination: Destination
    files: tuple[Path, ...]
    """Its data file if it has one, and then the model itself."""
    library: Path | None
    arches: tuple[str, ...]
    ops: dict[str, int]
    kernels: int
    runnable: Path
    """A binary copy, if onnxruntime cannot open the staged model. Otherwise it is that one."""
    loadable: Path | None
    """The library, at a path from which the check can load it."""
    domain: str
    """That of its groups."""

    @property
    def all_files(self) -> list[Path]:
        return [*filter(None, [self.library]), *self.files]

    @property
    def published_library(self) -> Path | None:
        return self.destination.library if self.library else None


class Compilation:
    """One model on its way from the user's file to the outputs."""

    def __init__(self, given: ModelLike, settings: Settings, scratch: Path) -> None:
        self.settings, self.scratch = settings, scratch
        self.target = resolve.target_of(settings)
        self.pipeline = resolve.pipeline_of(settings, self.target)
        resolve.custom_ops_of(settings)  # a missing file fails before the work, and not after
        resolve.threads_of(settings)
        if settings.check or settings.tune:
            require_provider(settings)

        settings.progress("loading")
        self.source, self.original = open_source(given, settings, scratch)
        if settings.check or (self.pipeline and settings.opset is None):
            require_support(self.original, self.source.label)
        self.claims = FileClaims(settings)
        self.claims.add_sources(self.source.files)
        self.cases = read_cases(settings.inputs, self.original)
        self.bounds = resolve.bounds_of(settings, self.original)
        self.notes = list(self.source.notes)

    @functools.cached_property
    def original(self) -> ir.Model:
        """It is loaded anew once the passes have taken it."""
        return self.source.load()

    def run_passes(self) -> tuple[Context, tuple[PassRecord, ...]]:
        context = Context(self.original, self.target)
        del self.original  # The passes work in place.
        return context, run_pipeline(context, self.pipeline, self.settings.progress)

    def stage(
        self,
        model: ir.Model,
        kernels: Mapping[str, Kernel],
        destination: Destination,
        staging: Path,
    ) -> StagedModel:
        """Write a model and build its library, and see that they may replace what is there."""
        self.settings.progress("writing")
        domain = GROUP_DOMAIN
        if kernels:
            stagger_unpacking(model)
            domain = move_to_own_domain(model, kernels)
        files, runnable = self._save(model, destination, staging)
        self.settings.progress(f"compiling {len(kernels)} kernels")
        path = staging / destination.library.name
        # With platforms, the library for this machine is only there to be checked.
        is_wanted = self.settings.check if platforms_of(self.target.backend) else True
        wanted = qualified(kernels, domain) if self.settings.library and is_wanted else {}
        arches = build_or_note(wanted, path, self.target.backend, self.notes)
        library = path if arches else None
        if library and not has_kernels_for(library, self.settings.provider):
            self.notes.append(cpu_only_note(destination.library))
        for new in filter(None, [library, *files[:-1]]):
            refuse_if_needed(destination.model.with_name(new.name), new, [destination.model])
        return StagedModel(
            destination=destination,
            files=tuple(files),
            library=library,
            arches=tuple(arches),
            ops=op_counts(model),
            kernels=len(kernels),
            domain=domain,
            runnable=runnable,
            loadable=self._loadable(path, destination) if arches and self.settings.check else None,
        )

    def replace_library(self, staged: StagedModel, library: Path) -> StagedModel:
        """Give a model another library, which can be loaded where it is."""
        assert staged.library is not None
        staged.library.unlink()  # It may still be mapped, so it is not overwritten.
        shutil.copyfile(library, staged.library)
        refuse_if_needed(staged.destination.library, library, [staged.destination.model])
        return replace(staged, loadable=library)

    def setup_of(self, staged: StagedModel) -> SessionSetup:
        return resolve.candidate_setup(self.settings, staged.runnable)

    @contextlib.contextmanager
    def reference(self) -> Iterator[LiveReference]:
        """Open the original model for a check."""
        settings, model = self.settings, self.source.load()
        tolerance = tolerance_for(model, self.bounds, settings.tf32)
        setup = resolve.reference_setup(settings, self.source.path)
        with ModelUnderTest(self.source.label, setup, model, self.scratch) as original:
            place_reference(original, settings, self.notes)
            yield LiveReference(original, self.cases, tolerance, settings.seed)

    def publish(self, staged: StagedModel, others: Sequence[Path] = ()) -> None:
        """Move the files into their folder, with these other libraries. Earlier ones go."""
        files = [*others, *staged.all_files]
        outdated = staged.destination.outdated_libraries(files)
        publish(files, staged.destination.model.parent, self.claims.sources, outdated)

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

    def _loadable(self, library: Path, destination: Destination) -> Path | None:
        loadable = loadable_copy(library, self.target.backend, self.scratch)
        if (problem := why_not_runnable(loadable)) is not None:
            problem = f"the kernels were built but not run, as {destination.library} {problem}"
            if self.settings.strict:
                raise InputError(f"{problem}. Nothing was written")
            self.notes.append(problem)
            return None
        if loadable != library and is_path_for_runtime(library) and sys.platform == "linux":
            self.notes.append(
                f"{destination.library} cannot be loaded where it is, as its folder is mounted "
                "noexec. The check used a copy"
            )
        return loadable


def op_counts(model: ir.Model) -> dict[str, int]:
    nodes = (node for graph in nested_graphs(model.graph) for node in graph)
    counts = Counter(GROUP if is_group_domain(node.domain) else node.op_type for node in nodes)
    return dict(counts.most_common())
