"""`graphpass.dump`: a model as it is loaded, and after each pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from graphpass.driver import arguments
from graphpass.driver.arguments import Shapes
from graphpass.driver.destination import refuse_to_replace
from graphpass.driver.source import ModelLike, PathLike, Source, open_source, scratch_folder
from graphpass.formats.staging import staged_file
from graphpass.formats.text.printer import print_model
from graphpass.formats.text.save import save_text
from graphpass.passes.base import Context
from graphpass.pipeline.manager import PassRecord, trace_pipeline
from graphpass.pipeline.options import OptionValue
from graphpass.pipeline.plugins import Plugin
from graphpass.reports.dot import to_dot
from graphpass.shapes.annotate import type_labels


class Stage:
    """The model at one point of a pipeline. It is valid until the next stage is asked for."""

    def __init__(self, context: Context, source: Source, record: PassRecord | None) -> None:
        self._context, self._source = context, source
        self.record = record
        """Of the pass that has just run. None before the first."""
        self.notes = () if record else source.notes

    def text(self) -> str:
        """ONNX text with the type of every value in a comment, and without the large weights."""
        model = self._context.model
        return print_model(model, type_labels(model, self._context.facts))

    def dot(self) -> str:
        """A Graphviz picture, with each group drawn as a box."""
        model = self._context.model
        return to_dot(model, type_labels(model, self._context.facts))

    def c_source(self) -> str:
        """The C of the kernels that have been lowered so far."""
        kernels = self._context.kernels
        return self._context.target.backend.source(kernels) if kernels else ""

    def save(self, path: PathLike) -> None:
        """Write ONNX text that parses back to this model."""
        refuse_to_replace([Path(path)], self._source.files)
        with staged_file(Path(path)) as staged:
            save_text(self._context.model, staged)


def dump(
    model: ModelLike,
    *,
    passes: str | None = None,
    skip: str | Iterable[str] = (),
    options: Mapping[str, Mapping[str, OptionValue]] | None = None,
    plugins: Iterable[Plugin] = (),
    target: str | None = None,
    shapes: Shapes | None = None,
    dims: Mapping[str, int] | None = None,
    weights: PathLike | None = None,
    dtypes: Mapping[str, str] | None = None,
    start_at: str | Iterable[str] = (),
    outputs: str | Iterable[str] = (),
    freeze_initializers: bool = False,
    trust_dim_names: bool = False,
    opset: int | None = None,
    wrt: str | Iterable[str] = (),
) -> Iterator[Stage]:
    """Yield the model as it is loaded, then after each pass. `passes=""` runs none."""
    goal = arguments.target_for(target).for_gradients() if wrt else arguments.target_for(target)
    steps = arguments.steps_of(goal, passes, skip, options, plugins, opset)
    with scratch_folder() as scratch:
        reading = arguments.reading_of((), shapes, dims, weights, dtypes)
        reading = arguments.with_edits(
            reading, start_at, outputs, freeze_initializers, trust_dim_names, wrt
        )
        source, loaded = open_source(model, reading, scratch)
    context = Context(loaded, goal)
    yield Stage(context, source, None)
    for _, record in trace_pipeline(context, steps):
        yield Stage(context, source, record)
