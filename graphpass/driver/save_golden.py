"""`graphpass.save_golden`, for a model or a folder of them."""

from __future__ import annotations

from pathlib import Path

from graphpass.driver.check import golden_of
from graphpass.driver.folders import is_folder, models_under, settings_by_model
from graphpass.driver.job import Job, ModelLike
from graphpass.driver.settings import PathLike, Settings
from graphpass.errors import InputError
from graphpass.formats.arrays import write_with_manifest
from graphpass.formats.references import is_model_file
from graphpass.formats.staging import staged_file
from graphpass.graph.constants import Array
from graphpass.verify.golden import Manifest, folder_manifest, is_golden


def run_save_golden(given: ModelLike, output: PathLike, settings: Settings) -> int:
    path, sources, arrays = Path(output), list[Path](), dict[str, Array]()
    if is_model_file(path):
        raise InputError(f"{path} would be taken for a model. Choose another name")
    if path.exists() and not is_golden(path):
        raise InputError(f"{path} is not a golden file, and would be replaced. Choose another name")

    def run(model: ModelLike, own: Settings) -> Manifest:
        with Job(own) as job:
            manifest = golden_of(job, model, path, arrays)
            sources.extend(job.claims.sources)
        return manifest

    if is_folder(given):
        folder = Path(str(given))
        by_name = settings_by_model(folder, models_under(folder), settings)
        models = {name: run(folder / name, own) for name, own in by_name.items()}
        whole, parts = folder_manifest(models), list(models.values())
    else:
        parts = [whole := run(given, settings)]
    with staged_file(path, sources) as staged:
        write_with_manifest(staged, whole, arrays)
    return sum(len(part["cases"]) for part in parts)
