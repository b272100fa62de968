"""Each command as a function. The keywords are rows of the table in `driver/settings.py`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import Parameter
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack, cast

from graphpass.driver.bench import Benchmark, run_bench
from graphpass.driver.check import run_check
from graphpass.driver.compare_folders import bench_folders, check_folders, folders_among
from graphpass.driver.dump import Stage, run_dump
from graphpass.driver.grad import GradResult, run_grad
from graphpass.driver.job import ModelLike
from graphpass.driver.optimize import OptimizeResult, run_optimize
from graphpass.driver.optimize_folder import FolderResult, run_optimize_folder
from graphpass.driver.save_golden import run_save_golden
from graphpass.driver.settings import (
    Bound,
    Loss,
    PathLike,
    Settings,
    Shapes,
    rows_of,
    settings_from,
)
from graphpass.pipeline.options import OptionValue
from graphpass.pipeline.plugins import Plugin
from graphpass.progress import Progress
from graphpass.verify.datasets import InputSource
from graphpass.verify.report import CheckReport

Inputs: TypeAlias = InputSource | Iterable[InputSource]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Keywords(TypedDict, total=False):
    """What a caller may give for each setting. The table says which function takes it."""

    passes: str | None
    skip: str | Iterable[str]
    before: str | Iterable[str]
    after: str | Iterable[str]
    options: Mapping[str, Mapping[str, OptionValue]] | None
    plugins: Iterable[Plugin]
    target: str | None
    format: str | None
    library: bool
    arch: str | Iterable[str]
    platform: str | Iterable[str]
    tune: bool
    precision: int
    max_error: Bound | None
    shapes: Shapes | None
    dims: Mapping[str, int] | None
    weights: PathLike | None
    dtypes: Mapping[str, str] | None
    start_at: str | Iterable[str]
    outputs: str | Iterable[str]
    ignore_padding: str | None
    slices: str | Iterable[str]
    drop_padding: bool
    freeze_initializers: bool
    trust_dim_names: bool
    opset: int | None
    external_data: bool | None
    check: bool
    strict: bool
    inputs: Inputs
    seed: int
    rtol: Bound | None
    atol: Bound | None
    provider: str
    device: int
    tf32: bool
    custom_ops: Iterable[PathLike]
    reproducer: PathLike | None
    measure: bool
    threads: int
    reserved: Iterable[PathLike]
    progress: Progress
    golden: PathLike | None
    expected: Inputs
    min_cosine: Bound | None
    top_k: Bound | None
    loss: Loss | None
    layer: str | Iterable[str]
    layers: bool
    require_kernels: bool
    trust_library: bool
    seconds: float
    by_op: bool
    by_layer: bool


def _takes_rows_of(command: str, **own_defaults: object) -> Callable[[_Function], _Function]:
    """Give a function exactly the keywords of a command, in its signature and in its calls."""

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        defaults = vars(Settings()) | own_defaults
        for name in rows_of(command):
            if name not in signature.parameters:
                default = None if defaults[name] == {} else defaults[name]
                parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default))
        signature = signature.replace(parameters=parameters)

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            signature.bind(*arguments, **keywords)
            return function(*arguments, **own_defaults | keywords)

        vars(call)["__signature__"] = signature
        return cast("_Function", call)

    return decorate


@_takes_rows_of("optimize")
def optimize(
    model: ModelLike, output: PathLike | None = None, **keywords: Unpack[Keywords]
) -> OptimizeResult:
    """Write an optimized model, by default to `NAME.opt.onnx`, and its kernel library beside it.

    The keywords mean the same in every function that has them.

    Args:
        model: A file, its contents, or an `onnx.ModelProto`. It may be binary ONNX, ONNX text or
            TorchScript IR.
        output: The file to write, or a folder for a file of the default name.
        passes: The pipeline, such as `"simplify,batchmm{min_side=8},fuse"`. The default is the
            target's.
        skip: The passes to leave out, which may be passes within `simplify`.
        before: Passes to insert before the first run of another, such as `"fuse=my-pass"`.
        after: Passes to insert after it, in the same form.
        options: The options of passes by name, such as `{"batchmm": {"min_side": 2}}`.
        plugins: Python files with custom passes, or tables of such passes by name.
        target: `"cpu"` generates kernels, `"cuda"` generates them for the GPU too, and
            `"portable"` gives one flat model for any runtime. The default is `"cpu"`, or under
            the CUDA provider `"portable"`.
        format: `"onnx"` or `"text"`. By default, the output's suffix decides.
        library: Whether to build the kernel library. The model also runs without it.
        arch: The instruction sets to build for, of `"avx512"`, `"avx2"`, `"baseline"` and
            `"native"`. On x86-64 the default is the first two. The target `"cuda"` also takes GPUs,
            such as `"sm_90"`.
        platform: The systems to build a library for, with zig, such as `"linux-arm64"` and
            `"windows-x64"`. The default is one library for this machine.
        tune: Whether to time each pass's alternatives on this machine, and keep the fastest.
        precision: With 16 or 8, layers multiply in as few bits as `max_error` allows. The result
            is then checked even without `check`. For the target `"portable"`, 16 gives float16.
        max_error: The relative L2 error that an output may have, in the form of `rtol`. The
            default is 0.002 at a precision of 16, 0.05 at 8, and 0.01 in float16.
        min_cosine: The cosine similarity that each row has to keep too, in the same form.
        top_k: Each row's largest element has to stay among so many largest too, in the same form.
        loss: A further budget. It takes the outputs of the original and of the result, each by
            name, and returns a number that grows with the error and has to stay under 1.
        shapes: Shapes to fix, by the name of an input. A name in a shape is a dynamic dim.
        dims: Sizes to fix, by the name of a dynamic dim.
        weights: An .npz or .safetensors file with the weights of TorchScript IR.
        dtypes: The types of the inputs of TorchScript IR, where `"*"` stands for the others.
        start_at: Inner values that become inputs, or layers whose operands do.
        outputs: The only outputs to keep, which may be inner values, or the results of layers.
            Both take globs for layers.
        ignore_padding: An input whose zeros mark padding. The outputs then have zeros there too,
            so that those tokens need not be computed.
        slices: The parts of outputs to keep, such as `"logits[:, -1:]"`.
        drop_padding: Whether the targets `"portable"` and `"cuda"` skip padded tokens too.
        freeze_initializers: Whether inputs that have default values become constants.
        trust_dim_names: Whether input dims with the same name are taken to have the same size.
        opset: The opset to convert to first.
        external_data: Whether the weights go to `OUTPUT.data`. By default they do if the input
            has a data file, or if the model is too large for one file.
        check: Whether to compare the results with the original's before anything is written.
        strict: Whether a check that is inconclusive, or that cannot run, is an `InputError`.
        inputs: Sets of inputs for the check and the timing. Each is a mapping of arrays, an .npz
            file, `"NAME=FILE.npy"`, a folder of test data, or one from `record`. By default they
            are generated.
        seed: The seed of generated inputs.
        rtol: A relative tolerance to use in place of the measured one. It is a number, or a
            number for each output by name, where `"*"` stands for the others.
        atol: An absolute tolerance, in the same form.
        provider: Where the check runs the optimized model, `"cpu"` or `"cuda"`. With the
            target `"cuda"`, it is CUDA.
        device: The GPU that CUDA runs on.
        tf32: Whether CUDA may multiply in TF32.
        custom_ops: Custom-op libraries that the model needs.
        reproducer: The folder for a small reproducer of a mismatch. The default is a temporary one.
        measure: Whether to time the result, and leave the kernels that clearly lose to their
            function bodies out of the library. Without `check`, nothing is timed either.
        threads: The number of threads on which models are timed, also by `tune`.
        reserved: Paths that the caller needs for itself, such as for a report. The call fails
            early if one of them is among the files that it reads or writes.
        progress: A function that is told each activity as it starts.

    Raises:
        MismatchError: The result does not match the original. Nothing is written.
        InputError: The model, a file or an option cannot be used. Nothing is written.
    """
    return run_optimize(model, output, settings_from(keywords))


@_takes_rows_of("optimize")
def optimize_folder(
    folder: PathLike, output: PathLike | None = None, **keywords: Unpack[Keywords]
) -> FolderResult:
    """Optimize every `.onnx` file under a folder, by default into `FOLDER.opt`.

    The output keeps the layout and the other files, has one library for all models, and appears
    whole or not at all. It takes the keywords of `optimize`. Each model gets the inputs, shapes
    and bounds that fit it.
    """
    return run_optimize_folder(folder, output, settings_from(keywords))


@_takes_rows_of("grad")
def grad(
    model: ModelLike, wrt: str | Iterable[str], output: PathLike, **keywords: Unpack[Keywords]
) -> GradResult:
    """Write `forward.onnx` and `backward.onnx`, with their libraries, into the folder `output`.

    `wrt` names inputs or initializers, and may hold globs. `optimize` explains the keywords.
    This raises `MismatchError` if a gradient disagrees with finite differences, and then writes
    nothing.
    """
    return run_grad(model, output, settings_from({**keywords, "wrt": wrt}))


@_takes_rows_of("dump")
def dump(
    model: ModelLike, *, wrt: str | Iterable[str] = (), **keywords: Unpack[Keywords]
) -> Iterator[Stage]:
    """Yield the model as it is loaded, and then after each pass.

    `passes=""` runs none, and `wrt` selects the pipeline of `grad`. `layer` shows only the nodes
    of some layers, and may hold globs. `optimize` explains the other keywords.
    """
    return run_dump(model, settings_from({**keywords, "wrt": wrt}))


@_takes_rows_of("check", strict=True)
def check(
    reference: ModelLike, candidate: ModelLike | None = None, **keywords: Unpack[Keywords]
) -> CheckReport:
    """Compare two models, or one with stored outputs, with itself on CUDA or with its library.

    The reference runs on the CPU, unless only CUDA can load it.
    A difference is reported, not raised.

    `golden` is a file from `save_golden`. `expected` holds the outputs that another framework gave
    for `inputs`, in any of their forms, or is a file from `capture`.

    `trust_library` loads a model's kernel library even if someone else built it. A library that
    cannot be run makes the verdict `unchecked`, unless `library` is false, which checks the model
    alone. Without `strict`, `inconclusive` passes.
    `require_kernels` raises `InputError` for a model whose kernels would not run, or that has none.
    Folders are compared model by model.

    `max_error`, `min_cosine` and `top_k` judge whole outputs, for models that differ on purpose.
    `layers` adds the errors of inner values. `optimize` explains the other keywords.
    """
    settings = settings_from(keywords)
    if folders := folders_among([reference] if candidate is None else [reference, candidate]):
        return check_folders(folders, settings)
    return run_check(reference, candidate, settings)


@_takes_rows_of("save_golden")
def save_golden(model: ModelLike, path: PathLike, **keywords: Unpack[Keywords]) -> int:
    """Store inputs with the model's outputs and noise on the CPU, and return how many sets.

    For a folder, the one file holds those of each model in it.
    """
    return run_save_golden(model, path, settings_from(keywords))


@_takes_rows_of("bench")
def bench(models: Iterable[ModelLike], **keywords: Unpack[Keywords]) -> list[Benchmark]:
    """Time models in turn under ORT_ENABLE_ALL, for about `seconds` on each set of inputs.

    Folders are timed model by model. `by_op` adds the time by op type, and `by_layer` the time,
    parameters and multiply-adds of each layer.
    `optimize` and `check` explain the other keywords.
    """
    settings, models = settings_from(keywords), list(models)
    if folders := folders_among(models):
        return bench_folders(folders, settings)
    return run_bench(models, settings)
