"""`graphpass.grad`: forward and backward graphs, checked before they are written."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from graphpass.autodiff.split import split_forward_backward
from graphpass.driver import arguments
from graphpass.driver.arguments import Inputs, Progress, Shapes
from graphpass.driver.destination import destination_for
from graphpass.driver.gradient_check import GradientGate
from graphpass.driver.libraries import build_or_note, op_counts
from graphpass.driver.source import ModelLike, PathLike, open_source, scratch_folder
from graphpass.errors import InputError
from graphpass.formats.save import save_model
from graphpass.formats.staging import publish, staging_folder
from graphpass.frontends.edits import wrt_inputs
from graphpass.passes.base import Context
from graphpass.pipeline.manager import PassRecord, run_pipeline
from graphpass.pipeline.options import OptionValue
from graphpass.pipeline.plugins import Plugin
from graphpass.runtime.setup import Setup
from graphpass.runtime.versions import require_support
from graphpass.shapes.analysis import GRADIENT_OF
from graphpass.verify.feeds import read_cases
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


def grad(
    model: ModelLike,
    wrt: str | Iterable[str],
    output: PathLike,
    *,
    passes: str | None = None,
    skip: str | Iterable[str] = (),
    options: Mapping[str, Mapping[str, OptionValue]] | None = None,
    plugins: Iterable[Plugin] = (),
    target: str | None = None,
    library: bool = True,
    arch: str | Iterable[str] = (),
    shapes: Shapes | None = None,
    dims: Mapping[str, int] | None = None,
    weights: PathLike | None = None,
    dtypes: Mapping[str, str] | None = None,
    start_at: str | Iterable[str] = (),
    outputs: str | Iterable[str] = (),
    freeze_initializers: bool = False,
    trust_dim_names: bool = False,
    opset: int | None = None,
    check: bool = True,
    strict: bool = False,
    inputs: Inputs = (),
    seed: int = 0,
    provider: str = "cpu",
    tf32: bool = False,
    custom_ops: Iterable[PathLike] = (),
    progress: Progress = arguments.no_progress,
) -> GradResult:
    """Write `forward.onnx` and `backward.onnx`, with their libraries, into the folder `output`.

    `wrt` names inputs or initializers, and may hold globs. Raises `MismatchError` if a gradient
    disagrees with finite differences, and then writes nothing.
    """
    goal = arguments.target_for(target, provider, arch).for_gradients()
    steps = arguments.steps_of(goal, passes, skip, options, plugins, opset)
    reading = arguments.reading_of(inputs, shapes, dims, weights, dtypes)
    reading = arguments.with_edits(
        reading, start_at, outputs, freeze_initializers, trust_dim_names, wrt
    )
    if not reading.edits.wrt:
        raise InputError("name at least one input or initializer to differentiate with respect to")

    with scratch_folder() as scratch, _created(Path(output)) as folder:
        progress("loading")
        source, loaded = open_source(model, reading, scratch)
        require_support(loaded, source.label)
        places = [
            destination_for(source, folder / f"{n}.onnx", None) for n in ("forward", "backward")
        ]
        cases, notes = read_cases(reading.inputs, loaded), list(source.notes)
        names = tuple(value.name or "" for value in wrt_inputs(loaded))
        context = Context(loaded, goal)
        records = run_pipeline(context, steps, progress)
        if not any(GRADIENT_OF.is_set(value) for value in context.model.graph.inputs):
            raise InputError(
                f"{source.label} has no float output, or the pipeline lacks differentiate"
            )
        halves = split_forward_backward(context)

        with staging_folder(places[0].model) as staging:
            files: list[Path] = []
            written, setups = [], []
            template = Setup(
                Path(), arguments.existing_files(custom_ops), provider=provider, tf32=tf32
            )
            for half, place in zip((halves.forward, halves.backward), places, strict=True):
                progress(f"compiling {len(half.kernels)} kernels")
                built, graph = staging / place.library.name, half.model.graph
                has_library = build_or_note(
                    half.kernels if library else {}, built, goal.backend, notes
                )
                files += [
                    *[built] * bool(has_library),
                    *save_model(half.model, staging / place.model.name),
                ]
                loadable = goal.backend.loadable(built) if has_library and check else None
                setups.append((replace(template, model=files[-1]), loadable))
                written.append(
                    GradModel(
                        output=place.model,
                        library=place.library if has_library else None,
                        inputs=tuple(value.name or "" for value in graph.inputs),
                        outputs=tuple(value.name or "" for value in graph.outputs),
                        ops=op_counts(half.model),
                    )
                )
            gate = GradientGate(source, setups[0], setups[1], scratch, progress)
            checks = gate.check(cases, seed, strict, notes) if check else ()
            outdated = [p.library for p, w in zip(places, written, strict=True) if not w.library]
            publish(files, folder, outdated)

    return GradResult(
        forward=written[0],
        backward=written[1],
        wrt=names,
        saved=halves.saved,
        subgraphs=halves.subgraphs,
        passes=records,
        checks=checks,
        notes=tuple(dict.fromkeys(notes)),
    )


@contextlib.contextmanager
def _created(folder: Path) -> Iterator[Path]:
    """The folder, which goes again if it is new and nothing comes to be in it."""
    is_new = not folder.is_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create the folder {folder}: {error.strerror}") from error
    try:
        yield folder
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
