"""A job is one call of graphpass. It opens the user's models, with the edits that they ask for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir

from graphpass.driver.batch_check import check_batch, fold_sizes
from graphpass.driver.claims import FileClaims
from graphpass.driver.model_formats import parse_model
from graphpass.driver.scratch import is_path_for_runtime, new_folder, temporary_directory
from graphpass.driver.settings import PathLike, Settings
from graphpass.errors import InputError
from graphpass.formats.save import save_model
from graphpass.formats.weights import data_files
from graphpass.frontends.batch.flow import BATCH
from graphpass.frontends.edits import Edits, overridable_weights
from graphpass.frontends.pins import Pins
from graphpass.frontends.trim import Trim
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
    load: Callable[[], ir.Model]
    """Each call gives the model anew, with the user's edits."""
    runnable: Callable[[], Path]

    @cached_property
    def path(self) -> Path:
        """The model as a binary ONNX file, which onnxruntime can run."""
        return self.runnable()


class Job(contextlib.ExitStack):
    """The files, the notes and the sessions of one call. They last until its block ends."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings, self.claims = settings, FileClaims(settings)
        self.notes: list[str] = []
        self._has_checked_batch = False

    @cached_property
    def scratch(self) -> Path:
        return Path(self.enter_context(temporary_directory()))

    def open(self, given: ModelLike, is_second: bool = False) -> tuple[Source, ir.Model]:
        """Return the source, and its model with the user's edits.

        A second model gets no edits, as it may have been written with the sizes and weights in it.
        """
        if isinstance(given, onnx.ModelProto):
            given = given.SerializeToString()
        contents = given if isinstance(given, bytes) else Path(given)
        origin = None if isinstance(contents, bytes) else contents
        settings, label = self.settings, str(origin or "<input>")
        parsed = parse_model(contents, label, settings)
        is_as_exported = not (is_second or parsed.is_torchscript)
        if is_as_exported and (settings.weights is not None or settings.dtypes):
            raise InputError(f"{label}: weights and dtypes can be supplied for TorchScript IR only")
        edits = Edits() if is_second else _edits(settings, with_pins=not parsed.is_torchscript)

        def load() -> tuple[ir.Model, bool]:
            model = parsed.load()
            with _naming(label):
                return model, edits.apply(model)

        def runnable() -> Path:
            if parsed.is_binary_file and not was_changed and is_path_for_runtime(files[0]):
                return files[0]
            return save_model(load()[0], new_folder(self.scratch) / "source.onnx")[-1]

        model, was_changed = load()
        files = (*filter(None, [origin]), *data_files(model))
        self.claims.add_sources(files)
        if (batch := BATCH.get(model)) is not None and not self._has_checked_batch:
            self._has_checked_batch = True
            with _naming(label):
                check_batch(parsed.load, origin, edits, batch, settings)
        self.notes += parsed.notes
        if is_as_exported and not settings.wrt:
            self.notes += _hint_to_freeze(model)
        return Source(label, origin, files, lambda: load()[0], runnable), model


@contextlib.contextmanager
def _naming(label: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{label}: {error}") from error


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
        pins=Pins(settings.shapes, settings.dims, fold=fold_sizes) if with_pins else Pins(),
        starts=settings.start_at,
        outputs=settings.outputs,
        trim=Trim(settings.ignore_padding, settings.slices),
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
