"""Finding the pass after which a model first differs from the original."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from graphpass.formats.save import save_model
from graphpass.passes.base import Context
from graphpass.pipeline.manager import NamedPass, trace_pipeline


def first_wrong_pass(
    context: Context, pipeline: Sequence[NamedPass], scratch: Path, is_wrong: Callable[[Path], bool]
) -> str | None:
    """Run the pipeline on the original model in `context`, and check it after each change."""
    path = scratch / "partly-optimized.onnx"
    for entry, record in trace_pipeline(context, pipeline, with_inner=True):
        if record.inner:  # the model was checked after each of them
            continue
        # A custom pass may change the model without saying so.
        if record.counts or entry.is_custom:
            save_model(context.model, path)
            if is_wrong(path):
                return entry.name
    return None
