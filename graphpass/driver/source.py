"""Opening the user's model, with the edits that the settings ask for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir

from graphpass.driver.model_formats import format_of, read_contents
from graphpass.driver.scratch import is_path_for_runtime, new_folder
from graphpass.driver.settings import PathLike, Settings
from graphpass.errors import InputError
from graphpass.formats.save import save_model
from graphpass.formats.weights import data_files
from graphpass.frontends.edits import Edits, overridable_weights
from graphpass.frontends.pins import Pins
from graphpass.libraries.lookup import Found, domains_of, find_library

ModelLike: TypeAlias = PathLike | bytes | onnx.ModelProto
"""A file, the contents of one, or a model in memory."""


@dataclass(frozen=True)
class Source:
    label: str
    origin: Path | None
    """The file that the user named."""
    files: tuple[Path, ...]
    """The user's files that make up the model."""
    notes: tuple[str, ...]
    load: Callable[[], ir.Model]
    """Each call gives the model anew, with the user's edits."""
    stand_in: Path | None
    """Where to write the model, if onnxruntime cannot run the user's file in its place."""

    @cached_property
    def path(self) -> Path:
        """The model as a binary ONNX file, which onnxruntime can run."""
        if self.stand_in is None:
            assert self.origin is not None
            return self.origin
        save_model(self.load(), self.stand_in)
        return self.stand_in


def open_source(
    given: ModelLike, settings: Settings, scratch: Path, is_second: bool = False
) -> tuple[Source, ir.Model]:
    """Return the source, and its model with the user's edits.

    A second model gets no edits, as it may have been written with the sizes and the weights in it.
    """
    if isinstance(given, onnx.ModelProto):
        given = given.SerializeToString()
    contents = read_contents(given if isinstance(given, bytes) else Path(given))
    label, origin, kind = contents.label, contents.origin, format_of(contents)
    has_supplements = settings.weights is not None or settings.dtypes
    if has_supplements and not kind.takes_supplements and not is_second:
        raise InputError(f"{label}: weights and dtypes can be supplied for TorchScript IR only")
    parsed = kind.parse(contents, settings)
    edits = Edits() if is_second else _edits(settings, with_pins=not kind.takes_supplements)

    def load() -> tuple[ir.Model, bool]:
        model = parsed.load()
        try:
            return model, edits.apply(model)
        except InputError as error:
            raise InputError(f"{label}: {error}") from error

    model, was_changed = load()
    files = (*filter(None, [origin]), *data_files(model))
    runs_in_place = contents.data is None and not was_changed and is_path_for_runtime(files[0])
    stand_in = None if runs_in_place else new_folder(scratch) / "source.onnx"
    is_as_exported = not (is_second or kind.takes_supplements or settings.wrt)
    notes = (*parsed.notes, *(_hint_to_freeze(model) if is_as_exported else ()))
    return Source(label, origin, files, notes, lambda: load()[0], stand_in), model


def _hint_to_freeze(model: ir.Model) -> tuple[str, ...]:
    count = len(overridable_weights(model))
    if not count:
        return ()
    subject = "1 weight is also an input" if count == 1 else f"{count} weights are also inputs"
    return (
        f"{subject}. `optimize` cannot fold or pack what a caller may override. "
        "If no caller does, pass --freeze-initializers",
    )


def _edits(settings: Settings, with_pins: bool) -> Edits:
    return Edits(
        pins=Pins(settings.shapes, settings.dims) if with_pins else Pins(),
        starts=settings.start_at,
        outputs=settings.outputs,
        freezes_initializers=settings.freeze_initializers,
        trusts_dim_names=settings.trust_dim_names,
        wrt=settings.wrt,
    )


def library_for(source: Source, model: ir.Model, trust_any: bool) -> Found:
    domains = domains_of(model.functions.values())
    if source.origin is None:
        problem = f"{source.label} is not a file, so its library cannot be found. Give its path"
        return Found(problem=problem if domains else None)
    found = find_library(source.origin, domains, trust_any)
    if found.is_untrusted:
        return replace(found, problem=f"{found.problem}. --trust-library loads it")
    return found
