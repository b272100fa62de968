"""`graphpass.grad`: forward and backward graphs, checked before they are written."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from graphpass.autodiff.split import Half, split_forward_backward
from graphpass.driver.build import Shipment
from graphpass.driver.compilation import Compilation, StagedModel
from graphpass.driver.destination import Destination
from graphpass.driver.gradient_check import GradientChecker
from graphpass.driver.job import ModelLike
from graphpass.driver.settings import PathLike, Settings
from graphpass.errors import InputError
from graphpass.formats.record import publish_named
from graphpass.formats.staging import make_folder, staging_folder
from graphpass.frontends.edits import wrt_inputs
from graphpass.pipeline.manager import PassRecord
from graphpass.shapes.analysis import GRADIENT_OF
from graphpass.verify.gradients import GradientCheck


@dataclass(frozen=True, kw_only=True)
class GradModel:
    output: Path
    library: Path | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    ops: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class GradResult:
    forward: GradModel
    backward: GradModel
    wrt: tuple[str, ...]
    saved: tuple[str, ...]
    """What the forward returns after the model's own outputs."""
    subgraphs: tuple[str, ...]
    passes: tuple[PassRecord, ...]
    checks: tuple[GradientCheck, ...]
    notes: tuple[str, ...]


def run_grad(model: ModelLike, output: PathLike, settings: Settings) -> GradResult:
    if not settings.wrt:
        raise InputError("name at least one input or initializer to differentiate with respect to")
    folder = Path(output)
    places = Destination(folder / "forward.onnx"), Destination(folder / "backward.onnx")
    with Compilation(model, settings) as job:
        job.claims.add_output(folder, "the output folder")
        for place in places:
            place.claim(job.claims, f"the {place.model.stem} model")
        names = tuple(value.name or "" for value in wrt_inputs(job.original))

        if not folder.is_dir():
            make_folder(folder, job.claims.sources)
            job.callback(_remove_if_empty, folder)
        with staging_folder(places[0].model) as staging:
            context, records = job.run_passes(job.pipeline)
            if not any(GRADIENT_OF.is_set(value) for value in context.model.graph.inputs):
                raise InputError(
                    f"{job.source.label} has no float output, or the pipeline lacks differentiate"
                )
            halves = split_forward_backward(context)
            parts = halves.forward, halves.backward
            staged = [
                job.stage(half.model, half.kernels, place, staging)
                for half, place in zip(parts, places, strict=True)
            ]
            checks = GradientChecker(job, *staged).run() if settings.check else ()
            files, described = [], []
            for half, each in zip(parts, staged, strict=True):
                libraries, shipment = job.ship(each)
                files += [*libraries, *each.files]
                described.append(_describe(half, each, shipment))
            outdated = [path for place in places for path in place.outdated_libraries(files)]
            publish_named("grad", files, folder, job.claims.sources, outdated)

    return GradResult(
        forward=described[0],
        backward=described[1],
        wrt=names,
        saved=halves.saved,
        subgraphs=halves.subgraphs,
        passes=records,
        checks=checks,
        notes=tuple(dict.fromkeys(job.notes)),
    )


def _describe(half: Half, staged: StagedModel, shipment: Shipment) -> GradModel:
    return GradModel(
        output=staged.destination.model,
        library=shipment.library,
        inputs=tuple(value.name or "" for value in half.model.graph.inputs),
        outputs=tuple(value.name or "" for value in half.model.graph.outputs),
        ops=staged.ops,
    )


def _remove_if_empty(folder: Path) -> None:
    if not any(folder.iterdir()):
        folder.rmdir()
