"""A batch that `--shape` has changed is tried on a few rows, before anything else is done."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from graphpass.driver.resolve import reference_setup
from graphpass.driver.scratch import new_folder, temporary_directory
from graphpass.driver.settings import Settings
from graphpass.errors import InputError, LoadError, RunError
from graphpass.formats.save import save_model
from graphpass.frontends.batch import Batch
from graphpass.frontends.pins import Pins, mixes_rows, pin_sizes
from graphpass.passes.base import Context
from graphpass.passes.simplify import Simplify
from graphpass.passes.simplify.dce import DeadCode
from graphpass.passes.simplify.fold import Fold
from graphpass.passes.simplify.inline import Inline
from graphpass.pipeline.manager import NamedPass, run_pipeline
from graphpass.pipeline.targets import target_for
from graphpass.verify.feeds import Case, read_cases
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.rows import RowCheck, row_count

_ROWS = 5


def fold_sizes(model: ir.Model) -> None:
    passes = {"inline": Inline(), "fold": Fold(), "dce": DeadCode()}
    members = tuple(NamedPass(name, action) for name, action in passes.items())
    context = Context(model, target_for("portable", "cpu"))
    run_pipeline(context, [NamedPass("simplify", Simplify(), members)])


def check_batch(
    load: Callable[[], ir.Model], origin: Path | None, batch: Batch, settings: Settings
) -> None:
    """`load` gives the model as it was exported. Raises `InputError` unless each row holds."""
    settings.progress("comparing the rows of a batch")

    def with_batch(size: int | str, scratch: str) -> ModelUnderTest:
        shapes = {name: list(sizes) for name, sizes in settings.shapes.items()}
        for name, axis in batch.axes:
            shapes[name][axis] = size
        model, folder = load(), new_folder(Path(scratch))
        inputs = {value.name for value in model.graph.inputs}
        shapes = {name: sizes for name, sizes in shapes.items() if name in inputs}
        pin_sizes(model, Pins(shapes, dims, batch.axes, fold_sizes))
        path = save_model(model, folder / "model.onnx")[-1]
        return ModelUnderTest("the model", reference_setup(settings, path), model, folder)

    own = {settings.shapes[name][axis] for name, axis in batch.axes}
    dims = {name: size for name, size in settings.dims.items() if name not in own}
    with temporary_directory() as scratch, with_batch(batch.size, scratch) as original:
        given: list[Case] = []
        if settings.inputs and not (settings.start_at or settings.outputs):
            with with_batch("batch", scratch) as dynamic:
                cases = read_cases(settings.inputs, dynamic.model, origin)
            given = [case for case in cases if row_count(batch, case.feed) > batch.size]
        with with_batch("batch" if given else max(_ROWS, batch.size + 1), scratch) as batched:
            try:
                node = RowCheck(original, batched, batch).first_fault(given, settings.seed)
            except RunError as error:
                if isinstance(error, LoadError) and not batch.is_held:
                    return  # Only a GPU runs this model, and nothing in it was rewritten.
                raise InputError(f"its batch cannot change, as it then fails: {error}") from error
    if node is not None:
        raise mixes_rows(node)
