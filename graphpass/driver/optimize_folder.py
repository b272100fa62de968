"""`graphpass.optimize_folder`: every model under a folder, with one library for all."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from graphpass.driver import resolve
from graphpass.driver.claims import data_sources, require_folder
from graphpass.driver.folder_copy import FolderCopy
from graphpass.driver.folder_swap import refuse_to_replace, swap_in
from graphpass.driver.folders import settings_by_model
from graphpass.driver.libraries import (
    Library,
    build_or_note,
    cross_build,
    for_this_machine,
    loadable_copy,
    platforms_of,
)
from graphpass.driver.optimize import Optimization, OptimizeResult
from graphpass.driver.scratch import is_path_for_runtime, scratch_folder
from graphpass.driver.settings import PathLike, Settings
from graphpass.errors import InputError, InternalError, RunError
from graphpass.formats.staging import staging_folder
from graphpass.kernels.backend import Backend
from graphpass.kernels.loop import Kernel
from graphpass.libraries.platforms import folder_stem, library_path
from graphpass.progress import within
from graphpass.runtime.sessions import Session


@dataclass(frozen=True, kw_only=True)
class FolderResult:
    output: Path
    library: Path | None
    """The one that this machine loads."""
    arch: str | None
    libraries: tuple[Library, ...]
    """There is one for each platform that was asked for."""
    models: dict[str, OptimizeResult]
    """They are by their paths within the folder."""


def run_optimize_folder(
    folder: PathLike, output: PathLike | None, settings: Settings
) -> FolderResult:
    source = Path(folder)
    if not source.is_dir():
        raise InputError(f"{source}: there is no such folder")
    target = Path(f"{source.resolve()}.opt" if output is None else output)
    backend = resolve.target_of(settings).backend
    copy = FolderCopy(source, keeps_data_files=settings.external_data is not False)
    copy.refuse_overlap(target)
    refuse_to_replace(target, copy.planned)
    place = target.resolve()
    require_folder(place)
    for path in map(Path, settings.reserved):
        if path.resolve().is_relative_to(place):
            raise InputError(f"{path} lies in {target}, which is replaced. Choose another name")
    own_settings = settings_by_model([source / model for model in copy.models], settings)

    with staging_folder(place) as staging:
        staged, results = staging / "new", {}
        ops: dict[str, Kernel] = {}
        copy.make_layout(staged)
        for model, (path, own) in zip(copy.models, own_settings.items(), strict=True):
            own = replace(own, progress=within(settings.progress, model.as_posix()))
            with scratch_folder() as scratch, staging_folder(staged) as alone:
                job = Optimization(path, alone / model.name, own, scratch, keeps_libraries=False)
                result = job.run()
                data = copy.put_model(model, result.output, result.data, staged)
            results[model] = replace(result, output=staged / model, data=data and target / data)
            ops |= job.ops if settings.library else {}
        settings.progress(f"compiling {len(set(ops.values()))} kernels")
        libraries = cross_build(ops, folder_stem(staged), backend, settings)
        library, arch = for_this_machine(libraries)
        notes: list[str] = []
        if not platforms_of(backend):
            library = library_path(folder_stem(staged))
            arch = ",".join(build_or_note(ops, library, backend, notes))
        if library is not None and arch and settings.check:
            _require_loading(results, library, backend, settings)
        settings.progress("copying the other files")
        copy.copy_files(staged)
        swap_in(staged, place, copy.sources(data_sources(settings)))

    shared = target / library.name if library is not None and arch else None
    return FolderResult(
        output=target,
        library=shared,
        arch=arch or None,
        libraries=tuple(replace(each, path=target / each.path.name) for each in libraries),
        models={
            model.as_posix(): replace(
                result,
                output=target / model,
                library=shared if result.kernels else None,
                arch=arch or None,
            )
            for model, result in results.items()
        },
    )


def _require_loading(
    results: Mapping[Path, OptimizeResult], library: Path, backend: Backend, settings: Settings
) -> None:
    """Each model was checked with a library of its own kernels, from the same sources."""
    with scratch_folder() as scratch:
        loadable = loadable_copy(library, backend, scratch)
        for model, result in results.items():
            has_run = result.check is not None and result.check.runs
            if not has_run or not is_path_for_runtime(result.output):
                continue
            setup = resolve.candidate_setup(settings, result.output)
            try:
                with Session(replace(setup, libraries=(*setup.libraries, loadable))) as session:
                    session.open()
            except RunError as error:
                problem = f"{model} does not load with the folder's library"
                raise InternalError(f"{problem}: {error}") from error
