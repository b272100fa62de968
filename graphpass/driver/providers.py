"""What a command has to find out before it relies on the CUDA provider."""

from __future__ import annotations

from dataclasses import replace

import onnx

from graphpass.driver import resolve
from graphpass.driver.settings import Settings
from graphpass.errors import InputError, LoadError, RunError
from graphpass.runtime.sessions import run_once
from graphpass.verify.model_under_test import ModelUnderTest

DIFFERS_ON_CUDA = "the original differs on CUDA too, so the provider may be the whole cause"

_SMALLEST_MODEL = """<ir_version: 8, opset_import: ["": 14]>
    probe () => (y) <float[1] x = {1}> { y = Relu (x) }"""


def require_provider(settings: Settings) -> None:
    """Fail before the work, and whether or not the model would ever reach the provider."""
    setup = resolve.candidate_setup(
        settings, onnx.parser.parse_model(_SMALLEST_MODEL).SerializeToString()
    )
    if setup.provider == "cpu":
        return
    settings.progress("starting CUDA")
    try:
        run_once(replace(setup, libraries=()), {})
    except RunError as error:
        raise InputError(f"the CUDA provider does not work: {error}") from error


def place_reference(reference: ModelUnderTest, settings: Settings, notes: list[str]) -> None:
    """Move a reference that the CPU provider cannot load to the user's, at full precision."""
    if settings.provider == "cpu":
        return
    try:
        reference.session().open()
    except LoadError as error:
        reference.setup = replace(resolve.candidate_setup(settings, reference.path), tf32=False)
        notes.append(f"the reference ran on CUDA, as the CPU provider cannot load it: {error}")
