"""Finding the pass after which a model first differs from the original."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from graphpass.formats.save import save_model
from graphpass.passes.base import Context
from graphpass.pipeline.manager import run_pass
from graphpass.pipeline.plugins import CustomPass
from graphpass.pipeline.spec import Step


def first_wrong_pass(
    context: Context, steps: Sequence[Step], scratch: Path, is_wrong: Callable[[Path], bool]
) -> str | None:
    """Run the steps on the original model in `context`, and check it after each."""
    path = scratch / "partly-optimized.onnx"
    for step in steps:
        # A custom pass may change the model without saying so.
        if run_pass(context, step).counts or isinstance(step.action, CustomPass):
            save_model(context.model, path)
            if is_wrong(path):
                return step.name
    return None
