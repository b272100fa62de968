"""`graphpass.dump`: a model as it is loaded, and after each pass."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from graphpass.driver import resolve
from graphpass.driver.claims import FileClaims
from graphpass.driver.job import Job, ModelLike
from graphpass.driver.settings import PathLike, Settings
from graphpass.formats.record import publish_named
from graphpass.formats.staging import make_folder, staged_file, staging_folder
from graphpass.formats.text.printer import print_model
from graphpass.formats.text.save import save_text
from graphpass.passes.base import Context
from graphpass.pipeline.manager import PassRecord, trace_pipeline
from graphpass.reports.dot import to_dot
from graphpass.shapes.annotate import type_labels


class Stage:
    """The model at one point of a pipeline. It is valid until the next stage is asked for."""

    def __init__(
        self,
        context: Context,
        claims: FileClaims,
        record: PassRecord | None,
        notes: tuple[str, ...],
        dim_names: dict[tuple[str | None, int], str],
    ) -> None:
        self._context, self._claims, self._dim_names = context, claims, dim_names
        self.record = record
        """The record of the pass that has just run, or None before the first."""
        self.notes = notes

    def text(self) -> str:
        """Return ONNX text with types and the passes' state in comments, and no large weights."""
        model = self._context.model
        return print_model(model, type_labels(model, self._context.facts, self._dim_names))

    def dot(self) -> str:
        """Return a Graphviz picture, with each group drawn as a box."""
        model = self._context.model
        return to_dot(model, type_labels(model, self._context.facts, self._dim_names))

    def c_source(self) -> str:
        """Return the C of the kernels that have been lowered so far."""
        kernels = self._context.kernels
        return self._context.target.backend.source(kernels) if kernels else ""

    def save(self, path: PathLike) -> None:
        """Write ONNX text that parses back to this model."""
        self._claims.check_file(Path(path), "a stage of the dump")
        with staged_file(Path(path), self._claims.sources) as staged:
            save_text(self._context.model, staged)

    def save_in(self, folder: PathLike, number: int) -> Path:
        """Like `save`, under a numbered name. Only an unchanged stage is replaced there."""
        name = self.record.name if self.record else "input"
        path = Path(folder, f"{number:02}-{name}.onnxtxt")
        make_folder(path.parent, self._claims.sources)
        self._claims.check_file(path, "a stage of the dump")
        with staging_folder(path) as staging:
            staged = save_text(self._context.model, staging / path.name)
            publish_named("dump", [staged], path.parent, self._claims.sources)
        return path


def run_dump(given: ModelLike, settings: Settings) -> Iterator[Stage]:
    target = resolve.target_of(settings)
    pipeline = resolve.pipeline_of(settings, target)
    job = Job(settings)
    context = Context(job.open(given)[1], target)
    dim_names: dict[tuple[str | None, int], str] = {}
    yield Stage(context, job.claims, None, tuple(job.notes), dim_names)
    for _, record in trace_pipeline(context, pipeline):
        yield Stage(context, job.claims, record, (), dim_names)
