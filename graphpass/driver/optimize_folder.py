"""`graphpass.optimize_folder`: every model under a folder, with one library for all."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from graphpass.driver import resolve
from graphpass.driver.build import LibraryBuilder, Shipment, joined
from graphpass.driver.claims import require_folder
from graphpass.driver.folder_copy import FolderCopy
from graphpass.driver.folder_swap import refuse_to_replace, swap_in
from graphpass.driver.folders import settings_by_model
from graphpass.driver.job import Job
from graphpass.driver.optimize import Optimization, OptimizeResult
from graphpass.driver.scratch import is_path_for_runtime
from graphpass.driver.settings import PathLike, Settings
from graphpass.errors import InputError, InternalError, RunError
from graphpass.formats.staging import staging_folder
from graphpass.libraries.platforms import folder_stem
from graphpass.runtime.sessions import Session


@dataclass(frozen=True, kw_only=True)
class FolderResult(Shipment):
    output: Path
    models: dict[str, OptimizeResult]
    """The result for each model, by its path within the folder."""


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
    own_settings = settings_by_model(source, copy.models, settings)

    with staging_folder(place) as staging, Job(settings) as job:
        folder, results, parts = staging / "new", {}, []
        copy.make_layout(folder)
        for model, own in own_settings.items():
            with staging_folder(folder) as alone:
                optimization = Optimization(source / model, alone / model.name, own)
                with optimization.staged() as (result, staged):
                    *data, file = staged.files
                    moved = copy.put_model(model, file, next(iter(data), None), folder)
            results[model] = replace(result, output=target / model, data=moved and target / moved)
            parts.append(staged.contents)

        builder = LibraryBuilder(backend, job.scratch, settings.progress)
        _, shipment = builder.to_ship(joined(parts), folder_stem(folder), target, settings.check)
        if shipment.library is not None and settings.check:
            ran = [model for model, result in results.items() if result.check and result.check.runs]
            _require_loading(folder, ran, builder.to_run(joined(parts)), settings)
        settings.progress("copying the other files")
        copy.copy_files(folder)
        swap_in(folder, place, copy.sources(job.claims.sources))

    models = {}
    for model, result in results.items():
        library = shipment.library if result.kernels else None
        notes = tuple(dict.fromkeys([*result.notes, *builder.notes]))
        models[model.as_posix()] = replace(result, library=library, arch=shipment.arch, notes=notes)
    return FolderResult(output=target, models=models, **vars(shipment))


def _require_loading(
    folder: Path, models: Iterable[Path], library: Path | None, settings: Settings
) -> None:
    """Each model was checked with a library of its own kernels, from the same sources."""
    for model in (model for model in models if is_path_for_runtime(folder / model)):
        setup = resolve.candidate_setup(settings, folder / model).with_library(library)
        try:
            with Session(setup) as session:
                session.open()
        except RunError as error:
            problem = f"{model} does not load with the folder's library"
            raise InternalError(f"{problem}: {error}") from error
