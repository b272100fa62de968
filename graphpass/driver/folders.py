"""What a folder of models holds, and which of the settings are for each of its models."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import onnx_ir as ir

from graphpass.driver.settings import TABLE, Kind, Settings
from graphpass.errors import InputError, reading
from graphpass.formats.load import load_model
from graphpass.formats.record import is_record
from graphpass.formats.references import is_model_file
from graphpass.formats.staging import is_staging_folder
from graphpass.frontends.pins import dim_names
from graphpass.frontends.trim import can_ignore_padding, parse_slice
from graphpass.progress import within
from graphpass.verify.datasets import InputSource, Side, read_sets
from graphpass.verify.feeds import read_cases, required_inputs

_FOR_ONE_MODEL = ("outputs", "start_at", "weights", "dtypes", "format", "expected")
_BY_NAME = [
    name for name, row in TABLE.items() if row.kind in (Kind.SHAPES, Kind.DIMS, Kind.BOUNDS)
]
_Reader: TypeAlias = Callable[[Sequence[InputSource]], object]


def is_folder(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and Path(given).is_dir()


def entries_under(folder: Path) -> Iterator[Path]:
    """Yield all files, folders and links, each folder before its contents. No link is followed."""
    with reading(folder):
        paths = sorted(folder.iterdir())
    for path in paths:
        if is_staging_folder(path) or is_record(path):
            continue
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from entries_under(path)


def is_model(path: Path) -> bool:
    """macOS leaves a file `._NAME` beside each that it copies to another file system."""
    return is_model_file(path) and path.is_file() and not path.name.startswith("._")


def models_under(folder: Path) -> list[Path]:
    """Return their paths within the folder."""
    if not (models := [p.relative_to(folder) for p in entries_under(folder) if is_model(p)]):
        raise InputError(f"{folder} has no model in it: no file there ends in .onnx")
    return models


def models_at(path: Path) -> list[Path]:
    return [path / name for name in models_under(path)] if path.is_dir() else [path]


def settings_by_model(
    folder: Path, names: Iterable[Path], settings: Settings
) -> dict[Path, Settings]:
    """Give each model, by its path in the folder, the inputs, shapes and bounds that fit it.

    This loads them all, so that a broken one shows before any work.
    """
    for name in _FOR_ONE_MODEL:
        if getattr(settings, name):
            raise InputError(f"{TABLE[name].flag} is for one model, and not for a folder")
    models = {path: load_model(folder / path) for path in names}
    files, own = [folder / path for path in models], {}
    read = {
        path: partial(read_cases, model=m, origin=folder / path, rivals=files)
        for path, m in models.items()
    }
    for path, model in models.items():
        inputs = _inputs_for(folder / path, model, settings.inputs, read[path])
        own[path] = replace(_settings_for(path, model, settings), inputs=inputs)
    for name in _BY_NAME:
        given = getattr(settings, name)
        for key in given if isinstance(given, Mapping) else ():
            if not any(key in getattr(each, name) for each in own.values()):
                raise InputError(f"{TABLE[name].flag}: no model in the folder has {key!r}")
    for text in settings.slices:
        if not any(text in each.slices for each in own.values()):
            raise InputError(f"--slice: no model in the folder has {parse_slice(text)[0]!r}")
    if settings.ignore_padding and not any(each.ignore_padding for each in own.values()):
        mask = settings.ignore_padding
        raise InputError(f"--ignore-padding: no model gives a value for each token of {mask!r}")
    for source in settings.inputs:
        if not any(source is taken for each in own.values() for taken in each.inputs):
            reasons = (f"{path.name}: {_why_unfit([source], read[path])}" for path in models)
            raise InputError(f"a set of inputs fits no model in the folder. {'. '.join(reasons)}")
    return own


def _settings_for(path: Path, model: ir.Model, settings: Settings) -> Settings:
    known: dict[Kind, Container[str | None]] = {
        Kind.SHAPES: {value.name for value in model.graph.inputs},
        Kind.DIMS: dim_names(model),
        Kind.BOUNDS: {"*", *(value.name for value in model.graph.outputs)},
    }
    changes: dict[str, Any] = {"progress": within(settings.progress, path.as_posix())}
    for name in _BY_NAME:
        if isinstance(given := getattr(settings, name), Mapping):
            changes[name] = {key: given[key] for key in given if key in known[TABLE[name].kind]}
    outputs = known[Kind.BOUNDS]
    changes["slices"] = tuple(text for text in settings.slices if parse_slice(text)[0] in outputs)
    if settings.ignore_padding and not can_ignore_padding(model, settings.ignore_padding):
        changes["ignore_padding"] = None
    return replace(settings, **changes)


def _inputs_for(
    path: Path, model: ir.Model, sources: Sequence[InputSource], read: _Reader
) -> Sequence[InputSource]:
    """Return the sources that fit. One that has the model's names has to."""
    if not _why_unfit(sources, read):
        return sources
    declared = {value.name or "" for value in model.graph.inputs}
    required = {v.name for v in required_inputs(model) if not isinstance(v.type, ir.OptionalType)}
    # Single arrays make a set only together.
    singles = [s for s in sources if _names_in([s], model) in [[{name}] for name in declared]]
    taken: list[InputSource] = []
    for group in (singles, *([s] for s in sources if not any(s is one for one in singles))):
        if (problem := _why_unfit(group, read)) is None:
            taken += group
        elif any(required <= names <= declared for names in _names_in(group, model)):
            raise InputError(f"{path}: {problem}")
    return tuple(s for s in sources if any(s is one for one in taken))


def _names_in(sources: Sequence[InputSource], model: ir.Model) -> list[set[str]]:
    """Return each set's own names, as an array that goes by its position may be for any model."""
    side = Side("input", model)
    side.names = []
    try:
        sets = read_sets(sources, side)
    except InputError:
        return []
    return [set(feed) for _, feed in sets if feed]


def _why_unfit(sources: Sequence[InputSource], read: _Reader) -> str | None:
    try:
        read(sources)
    except InputError as error:
        return str(error)
    return None
