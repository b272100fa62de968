"""A batch that `--shape` has changed is tried on a few rows, before anything else is done."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from graphpass.driver.resolve import reference_setup
from graphpass.driver.scratch import new_folder, temporary_directory
from graphpass.driver.settings import Settings
from graphpass.errors import InputError, LoadError, RunError
from graphpass.formats.save import save_model
from graphpass.frontends.batch.flow import Batch
from graphpass.frontends.edits import Edits
from graphpass.frontends.pins import Pins, mixes_rows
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
    load: Callable[[], ir.Model],
    origin: Path | None,
    edits: Edits,
    batch: Batch,
    settings: Settings,
) -> None:
    """`load` gives the model as it was exported. Raises `InputError` unless each row holds."""
    settings.progress("comparing the rows of a batch")
    pins, inputs = edits.pins, {value.name for value in load().graph.inputs}
    if all(name in inputs for name, _ in batch.axes):  # A cut might take these away.
        shapes = {name: sizes for name, sizes in pins.shapes.items() if name in inputs}
        edits, pins = replace(edits, starts=()), replace(pins, shapes=shapes)
    own = {pins.shapes[name][axis] for name, axis in batch.axes}
    dims = {name: size for name, size in pins.dims.items() if name not in own}

    def with_batch(size: int | str) -> ModelUnderTest:
        shapes = {name: list(sizes) for name, sizes in pins.shapes.items()}
        for name, axis in batch.axes:
            shapes[name][axis] = size
        model, folder = load(), new_folder(Path(scratch))
        Edits(Pins(shapes, dims, batch.axes, pins.fold), edits.starts, edits.outputs).apply(model)
        path = save_model(model, folder / "model.onnx")[-1]
        return ModelUnderTest("the model", reference_setup(settings, path), model, folder)

    with temporary_directory() as scratch, with_batch(batch.size) as original:
        given: list[Case] = []
        if settings.inputs:
            batched = with_batch("batch")
            # The command itself reports inputs that do not fit.
            with contextlib.suppress(InputError):
                cases = read_cases(settings.inputs, batched.model, origin)
                given = [case for case in cases if row_count(batch, case.feed) > batch.size]
        if not given:
            batched = with_batch(max(_ROWS, batch.size + 1))
        with batched:
            try:
                node = RowCheck(original, batched, batch).first_fault(given, settings.seed)
            except RunError as error:
                if isinstance(error, LoadError) and not batch.is_held:
                    return  # Only a GPU runs this model, and nothing in it was rewritten.
                raise InputError(f"its batch cannot change, as it then fails: {error}") from error
    if node is not None:
        raise mixes_rows(node)
