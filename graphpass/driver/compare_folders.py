"""`check` and `bench` on folders, whose models are paired by their paths."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from graphpass.driver.bench import Benchmark, run_bench
from graphpass.driver.check import run_check
from graphpass.driver.folders import is_folder, models_under, settings_by_model
from graphpass.driver.job import ModelLike
from graphpass.driver.settings import Settings
from graphpass.errors import InputError
from graphpass.libraries.lookup import domains_in_file, no_kernels_note
from graphpass.verify.golden import Golden, read_golden
from graphpass.verify.report import CheckReport, Verdict, worst


def folders_among(given: Sequence[ModelLike]) -> list[Path]:
    """Return them all if they are folders, or none if none is."""
    folders = [Path(str(each)) for each in given if is_folder(each)]
    if folders and len(folders) < len(given):
        raise InputError(f"{folders[0]} is a folder, and can only be compared with another folder")
    return folders


def check_folders(folders: Sequence[Path], settings: Settings) -> CheckReport:
    first, last = folders[0], folders[-1]
    with_kernels = {name for name in models_under(last) if domains_in_file(last / name)}
    if settings.require_kernels and not with_kernels:
        raise InputError(f"the kernels would not run: {no_kernels_note(last)}")
    reports, goldens = {}, _goldens(first, settings)
    for name, own in settings_by_model(first, models_under(first), settings).items():
        has_kernels, other = name in with_kernels, last / name if folders[1:] else None
        if other is not None and not other.is_file():
            reports[name] = _unpaired(f"{other} is missing")
        elif settings.golden and name not in goldens:
            reports[name] = _unpaired(f"{first / name} is new")
        elif other or goldens or has_kernels or not with_kernels or own.provider != "cpu":
            own = replace(own, require_kernels=settings.require_kernels and has_kernels)
            reports[name] = run_check(first / name, other, own, goldens.get(name))
    for name in goldens:
        reports.setdefault(name, _unpaired(f"{first / name} is missing"))
    for name in models_under(last):
        if not (first / name).is_file():
            reports[name] = _unpaired(f"{last / name} is new")
    parts = reports.values()
    return CheckReport(
        verdict=worst(part.verdict for part in parts),
        runs=tuple(run for part in parts for run in part.runs),
        interface=tuple(difference for part in parts for difference in part.interface),
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        no_evidence=tuple(why for part in parts for why in part.no_evidence),
        not_run=tuple(dict.fromkeys(why for part in parts for why in part.not_run)),
        strict=settings.strict,
        bounds=tuple(dict.fromkeys(flag for part in parts for flag in part.bounds)),
        left_out=tuple(dict.fromkeys(path for part in parts for path in part.left_out)),
        models={name.as_posix(): report for name, report in reports.items()},
    )


def _goldens(folder: Path, settings: Settings) -> dict[Path, Golden]:
    if settings.golden is None:
        return {}
    if not (models := read_golden(Path(settings.golden)).models):
        raise InputError(f"{settings.golden} was saved for one model, and {folder} is a folder")
    return models


def bench_folders(folders: Sequence[Path], settings: Settings) -> list[Benchmark]:
    by_name = settings_by_model(folders[0], models_under(folders[0]), settings)
    for path in (folder / name for folder in folders for name in by_name):
        if not path.is_file():
            raise InputError(f"{path}: there is no such file")
    return [
        replace(result, inputs=f"{name.as_posix()}, {result.inputs}")
        for name, own in by_name.items()
        for result in run_bench([folder / name for folder in folders], own)
    ]


def _unpaired(problem: str) -> CheckReport:
    return CheckReport(verdict=Verdict.MISMATCH, interface=(problem,))
