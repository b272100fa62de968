"""The table of settings, which gives each option its flag, its config key and its keyword.

A field's name is its keyword and, with dashes or underscores, its config key. To add an option,
add a field here and its type to `Keywords` in `api/commands.py`, and read it where it matters.

`--help` is built from this module, so it imports nothing heavy.
"""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeAlias

from graphpass.errors import InputError, suggestion
from graphpass.progress import Progress, no_progress

if TYPE_CHECKING:
    from graphpass.pipeline.options import OptionValue
    from graphpass.pipeline.plugins import Plugin
    from graphpass.verify.datasets import InputSource

PathLike: TypeAlias = str | os.PathLike[str]
Shapes: TypeAlias = Mapping[str, Sequence[int | str]]
Bound: TypeAlias = float | Mapping[str, float]
"""One bound for all outputs, or one for each by name, where "*" stands for the others."""
Loss: TypeAlias = Callable[[Mapping[str, Any], Mapping[str, Any]], float]
"""Takes the outputs of the original and of the result. Up to 1 is inside the budget."""


class Kind(enum.Enum):
    """The kind of a value decides how a flag and a config file spell it."""

    SWITCH = "--x or --no-x"
    FLAG = "--x alone"
    TEXT = "text"
    WHOLE = "a whole number"
    NUMBER = "a number"
    NAMES = "names, from a flag that repeats"
    LIST = "names, from one flag with commas"
    PIPELINE = "passes with their options"
    PASS_OPTIONS = "a table of options for each pass"
    SHAPES = "a shape for each name"
    DIMS = "a size for each name"
    DTYPES = "a type for each name"
    BOUNDS = "a tolerance for all outputs, or for each"
    FILE = "a file that is read"
    FILES = "files that are read"
    ARRAYS = "files or folders of arrays that are read"
    OUTPUT = "a path that is written"
    PYTHON = "a value that only a program can give"


@dataclass(frozen=True)
class Row:
    kind: Kind
    commands: str
    """The names of the functions that take it. Each but `save_golden` is also a command."""
    flag: str | None = None
    help: str = ""
    metavar: str | None = None
    choices: tuple[str | int, ...] = ()
    minimum: int | None = None
    in_config: bool = True
    """What belongs to a single run, such as the file to compare with, has no config key."""
    runs_code: bool = False
    """Such a key counts only in a config file that the user has named."""


def _row(default: object, *columns: Any, **more: Any) -> Any:
    return field(default_factory=lambda: default, metadata={"row": Row(*columns, **more)})


_EMPTY: Mapping[str, Any] = MappingProxyType({})

_BUILD = "optimize grad"
_TRANSFORM = f"{_BUILD} dump"
_RUN = f"{_BUILD} check bench"
_FEED = f"{_RUN} save_golden"
_ALL = f"{_FEED} dump"
_TRIM = "optimize check bench save_golden dump"


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every option of one call, in the order of `--help`."""

    # The pipeline
    passes: str | None = _row(
        None, Kind.PIPELINE, _TRANSFORM, "--passes",
        "The passes to run, such as simplify,batchmm{min_side=8}.", metavar="LIST")
    skip: Sequence[str] = _row(
        (), Kind.NAMES, _TRANSFORM, "--skip", "The passes to leave out.", metavar="LIST")
    before: Sequence[str] = _row(
        (), Kind.NAMES, _TRANSFORM, "--before",
        "Insert passes before another, as in fuse=my-pass.", metavar="PASS=LIST")
    after: Sequence[str] = _row(
        (), Kind.NAMES, _TRANSFORM, "--after", "Insert passes after another.", metavar="PASS=LIST")
    options: Mapping[str, Mapping[str, OptionValue]] = _row(
        _EMPTY, Kind.PASS_OPTIONS, _TRANSFORM, "--set",
        "Set one option of a pass, as in batchmm.min_side=2.", metavar="PASS.OPTION=VALUE")
    plugins: Sequence[Plugin] = _row(
        (), Kind.FILES, _TRANSFORM, "--plugin",
        "A Python file with custom passes.", runs_code=True)
    target: str | None = _row(
        None, Kind.TEXT, _TRANSFORM, "--target",
        "cpu (default) generates kernels. cuda generates them for the GPU too, and checks there. "
        "portable gives one flat model for any runtime.",
        choices=("cpu", "cuda", "portable"))
    drop_padding: bool = _row(
        False, Kind.FLAG, "optimize dump", "--drop-padding",
        "Skip padded tokens for the targets portable and cuda too. Shapes then depend on data.")
    tune: bool = _row(
        False, Kind.SWITCH, "optimize", "--tune",
        "Time each pass's alternatives on this machine, and keep the fastest.")
    precision: int = _row(
        32, Kind.WHOLE, "optimize", "--precision",
        "32 (default) keeps the results. 16 and 8 multiply in as few bits as --max-error allows. "
        "For the target portable, 16 gives float16.",
        choices=(32, 16, 8))

    # What is written
    format: str | None = _row(
        None, Kind.TEXT, "optimize", "--format",
        "The output's format. Default: text for .onnxtxt and stdout, else onnx.",
        choices=("onnx", "text"))
    external_data: bool | None = _row(
        None, Kind.SWITCH, "optimize", "--external-data",
        "Write the weights to OUTPUT.data. Default: if MODEL has a data file, or is over 2 GiB.")
    library: bool = _row(
        True, Kind.SWITCH, f"{_BUILD} check", "--library",
        "Build the kernel library, or in check run it (default).")
    arch: Sequence[str] = _row(
        (), Kind.LIST, _BUILD, "--arch",
        "Build for any of avx512, avx2, baseline and native. Default on x86-64: avx512,avx2. "
        "The target cuda also takes GPUs, such as sm_90.", metavar="LIST")
    platform: Sequence[str] = _row(
        (), Kind.NAMES, "optimize", "--platform",
        "Build a library with zig for each of these: linux-x64, linux-arm64, linux-musl-x64, "
        "macos-arm64, macos-x64, windows-x64. Default: one for this machine.", metavar="LIST")

    # What the model's file does not say
    shapes: Shapes = _row(
        _EMPTY, Kind.SHAPES, _ALL, "--shape",
        "Set an input's shape. A name is a dynamic dim, as in x=batch,3,8.", metavar="NAME=1x3x8")
    dims: Mapping[str, int] = _row(
        _EMPTY, Kind.DIMS, _ALL, "--dim", "Fix the size of a dynamic dim.", metavar="NAME=SIZE")
    weights: PathLike | None = _row(
        None, Kind.FILE, _ALL, "--weights",
        "An .npz or .safetensors file with the weights of TorchScript IR.")
    dtypes: Mapping[str, str] = _row(
        _EMPTY, Kind.DTYPES, _ALL, "--dtype",
        "The type of an input of TorchScript IR.", metavar="[NAME=]TYPE")

    # Changes to the model's interface
    outputs: Sequence[str] = _row(
        (), Kind.NAMES, _TRANSFORM, "--outputs",
        "Keep only these outputs. Inner values count too, and layers, with globs.", metavar="NAME")
    start_at: Sequence[str] = _row(
        (), Kind.NAMES, _TRANSFORM, "--start-at",
        "Make an inner value an input, or all that a layer reads.", metavar="NAME")
    ignore_padding: str | None = _row(
        None, Kind.TEXT, _TRIM, "--ignore-padding",
        "Give zeros in the outputs where this input is 0, so that padded tokens can be skipped.",
        metavar="MASK")
    slices: Sequence[str] = _row(
        (), Kind.NAMES, _TRIM, "--slice",
        "Keep only a part of an output, as in 'logits[:, -1:]'.", metavar="OUTPUT[INDICES]")
    freeze_initializers: bool = _row(
        False, Kind.FLAG, _TRANSFORM, "--freeze-initializers",
        "Turn the inputs that have default values into constants.")
    trust_dim_names: bool = _row(
        False, Kind.FLAG, _TRANSFORM, "--trust-dim-names",
        "Assume that input dims with the same name have the same size.")
    opset: int | None = _row(
        None, Kind.WHOLE, _TRANSFORM, "--opset", "Convert to this opset first.", minimum=7)
    wrt: Sequence[str] = _row(
        (), Kind.NAMES, "grad dump", "--wrt",
        "Differentiate with respect to these inputs or initializers. Globs work too.",
        metavar="NAME", in_config=False)
    layer: Sequence[str] = _row(
        (), Kind.NAMES, "dump", "--layer",
        "Show only the nodes of these layers. Globs work too.", metavar="NAME", in_config=False)

    # Running the model
    inputs: Sequence[InputSource] = _row(
        (), Kind.ARRAYS, _FEED, "--inputs",
        "An .npz file, NAME=FILE.npy, a test_data_set folder, or a folder from graphpass.record. "
        "Default: generated inputs.")
    seed: int = _row(0, Kind.WHOLE, _FEED, "--seed", "The seed of generated inputs.", minimum=0)
    provider: str = _row(
        "cpu", Kind.TEXT, _RUN, "--provider",
        "Where onnxruntime runs the model. Default: cpu.", choices=("cpu", "cuda"))
    device: int = _row(
        0, Kind.WHOLE, _RUN, "--device", "The GPU that CUDA runs on. Default: 0.", minimum=0)
    tf32: bool = _row(False, Kind.SWITCH, _RUN, "--tf32", "Let CUDA multiply in TF32.")
    custom_ops: Sequence[PathLike] = _row(
        (), Kind.FILES, _FEED, "--custom-ops",
        "A custom-op library that the model needs.", runs_code=True)
    trust_library: bool = _row(
        False, Kind.FLAG, "check bench", "--trust-library",
        "Load a model's kernel library even if someone else built it.", runs_code=True)
    require_kernels: bool = _row(
        False, Kind.FLAG, "check", "--require-kernels",
        "Exit with 2 if the model has no kernels.")

    # The check
    check: bool = _row(
        True, Kind.SWITCH, _BUILD, "--check",
        "Check the results against the original before writing (default). "
        "In optimize, --no-check also turns off the timing and the guard.")
    strict: bool = _row(
        False, Kind.SWITCH, f"{_BUILD} check", "--strict",
        "Exit with 2 if the verdict is inconclusive. That is the default of check.")
    rtol: Bound | None = _row(
        None, Kind.BOUNDS, "optimize check", "--rtol",
        "Use this relative tolerance in place of the measured one.", metavar="[OUTPUT=]X")
    atol: Bound | None = _row(
        None, Kind.BOUNDS, "optimize check", "--atol",
        "Use this absolute tolerance in place of the measured one.", metavar="[OUTPUT=]X")
    max_error: Bound | None = _row(
        None, Kind.BOUNDS, "optimize check", "--max-error",
        "Allow this relative L2 error. Default: 0.002 at --precision 16, 0.05 at 8, "
        "and 0.01 in float16.",
        metavar="[OUTPUT=]E")
    min_cosine: Bound | None = _row(
        None, Kind.BOUNDS, "optimize check", "--min-cosine",
        "A budget for check and --precision: each row keeps this cosine similarity.",
        metavar="[OUTPUT=]C")
    top_k: Bound | None = _row(
        None, Kind.BOUNDS, "optimize check", "--top-k",
        "A budget for check and --precision: each row's largest element stays in its top K.",
        metavar="[OUTPUT=]K")
    loss: Loss | None = _row(None, Kind.PYTHON, "optimize", in_config=False)
    layers: bool = _row(
        False, Kind.FLAG, "check", "--layers",
        "List how the error grows through the graph, worst first.", in_config=False)
    expected: Sequence[InputSource] = _row(
        (), Kind.ARRAYS, "check", "--expected",
        "Compare with the outputs that another framework gave for --inputs, in the same forms, "
        "or with a file from graphpass.capture.",
        in_config=False)
    golden: PathLike | None = _row(
        None, Kind.FILE, "check", "--golden",
        "Compare with the outputs that --save-golden stored.", in_config=False)
    reproducer: PathLike | None = _row(
        None, Kind.OUTPUT, "optimize", "--reproducer",
        "On a mismatch, write a small reproducer to this folder.", in_config=False)

    # Timing
    measure: bool = _row(True, Kind.PYTHON, "optimize", in_config=False)
    threads: int = _row(
        1, Kind.WHOLE, "optimize bench", "--threads",
        "Time models on this many threads. Default: 1.", minimum=1)
    seconds: float = _row(
        3.0, Kind.NUMBER, "bench", "--seconds",
        "How long to time each set of inputs. Default: 3.", minimum=0)
    by_op: bool = _row(
        True, Kind.SWITCH, "bench", "--by-op", "Show the time by op type (default).")
    by_layer: bool = _row(
        False, Kind.FLAG, "bench", "--by-layer",
        "Show the time, parameters and multiply-adds of each layer.")

    # The caller
    reserved: Sequence[PathLike] = _row((), Kind.PYTHON, f"{_RUN} dump", in_config=False)
    progress: Progress = _row(no_progress, Kind.PYTHON, _RUN, in_config=False)

    def __post_init__(self) -> None:
        for name, row in TABLE.items():
            if (value := getattr(self, name)) is None:
                continue
            if row.choices and value not in row.choices:
                hint = suggestion(str(value), map(str, row.choices))
                raise InputError(f"there is no {name} {value!r}. {hint}")
            if row.minimum is not None and value < row.minimum:
                raise InputError(f"{name} has to be at least {row.minimum}, not {value}")
# fmt: on
TABLE: Mapping[str, Row] = {each.name: each.metadata["row"] for each in fields(Settings)}


def rows_of(command: str) -> dict[str, Row]:
    return {name: row for name, row in TABLE.items() if command in row.commands.split()}


def settings_from(arguments: Mapping[str, Any]) -> Settings:
    """Pick the settings from a public function's arguments, and give each the form of its field."""
    defaults, given = Settings(), {}
    for name in TABLE.keys() & arguments.keys():
        value, default = arguments[name], getattr(defaults, name)
        if isinstance(default, tuple):
            value = (value,) if isinstance(value, str | os.PathLike | Mapping) else tuple(value)
        elif isinstance(default, Mapping):
            value = value or default
        given[name] = value
    if given.get("target") == "cuda" and given.get("provider", "cpu") == "cpu":
        given["provider"] = "cuda"  # A check on the CPU alone would pass its GPU kernels unseen.
    return Settings(**given)
