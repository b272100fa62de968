"""`graphpass.dump`: a model as it is loaded, and after each pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from graphpass.driver import resolve
from graphpass.driver.claims import FileClaims
from graphpass.driver.job import Job, ModelLike
from graphpass.driver.settings import PathLike, Settings
from graphpass.errors import InputError
from graphpass.formats.record import publish_named
from graphpass.formats.references import WeightIndex
from graphpass.formats.staging import make_folder, staged_file, staging_folder
from graphpass.formats.text.printer import print_model
from graphpass.formats.text.save import dump_text, save_text, view_of
from graphpass.graph.layers import matching_layer
from graphpass.graph.selection import layer_hint, nodes_by_layer, selector
from graphpass.graph.walk import nested_nodes
from graphpass.passes.base import Context
from graphpass.pipeline.manager import PassRecord, trace_pipeline
from graphpass.reports.dot import to_dot
from graphpass.shapes.annotate import type_labels


@dataclass(frozen=True)
class _Dump:
    """What all the stages share."""

    context: Context
    claims: FileClaims
    weights: WeightIndex
    shows: Callable[[ir.Node], bool] | None
    dim_names: dict[tuple[str | None, int], str] = field(default_factory=dict)


class Stage:
    """The model at one point of a pipeline. It is valid until the next stage is asked for."""

    def __init__(self, dump: _Dump, record: PassRecord | None, notes: Sequence[str] = ()) -> None:
        self._dump, self._context, self._claims = dump, dump.context, dump.claims
        self.record = record
        """The record of the pass that has just run, or None before the first."""
        self.notes = tuple(notes)

    def text(self, patches: bool = True) -> str:
        """Return ONNX text with layers, types and the passes' state in comments.

        Weights are references to the model's files. A large one that no file holds is left out.
        Without `patches`, so is what the syntax cannot say, such as doc strings.
        """
        model, shows = self._context.model, self._dump.shows
        view = replace(view_of(model, self._labels(), self._dump.weights), shows=shows)
        return dump_text(model, view) if patches and not shows else print_model(model, view)

    def dot(self) -> str:
        """Return a Graphviz picture, with each group drawn as a box."""
        return to_dot(self._context.model, self._labels(), self._dump.shows)

    def _labels(self) -> dict[ir.Value, str]:
        return type_labels(self._context.model, self._context.facts, self._dump.dim_names)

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
    source, model = job.open(given)
    for pattern in settings.layer:
        if not nodes_by_layer(nested_nodes(model.graph), pattern):
            hint = layer_hint(pattern, nested_nodes(model.graph)) or "A whole dump shows them"
            raise InputError(f"{source.label}: no layer matches {pattern!r}. {hint}")
    weights = WeightIndex(source.files if source.origin else ())
    shows = selector(settings.layer) if settings.layer else None
    dump = _Dump(Context(model, target), job.claims, weights, shows)
    yield Stage(dump, None, job.notes)
    for _, record in trace_pipeline(dump.context, pipeline):
        yield Stage(dump, _about(record, settings.layer))


def _about(record: PassRecord, patterns: Sequence[str]) -> PassRecord:
    """Keep the remarks on the selected layers."""
    if not patterns:
        return record
    own = (r for r in record.remarks if any(matching_layer(r.layer, each) for each in patterns))
    return replace(record, remarks=tuple(own))
