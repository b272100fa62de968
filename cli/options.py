"""Options that mean the same in every command. Each is named as the library's argument is."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])
_Decorator = Callable[[Any], Any]

FILE = click.Path(allow_dash=True, readable=False)


def parse_shape(text: str) -> list[int | str]:
    """`1x3x224x224`, or with commas where a dim's name has an x in it: `batch,max_length`."""
    if not text:
        return []
    items = [item.strip() for item in text.split("," if "," in text else "x")]
    items = items[:-1] if len(items) == 2 and not items[1] and "," in text else items
    if not all(re.fullmatch(r"[0-9]+|[^\W\d][\w.]*", item) for item in items):
        raise ValueError(text)
    return [int(item) if item.isdecimal() else item for item in items]


def _assignments(flag: str, name: str, form: str, convert: Callable[[str], Any], help: str) -> Any:
    """A repeatable NAME=VALUE option. If the form has its NAME in brackets, it may be left out."""

    def parse(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
        values = {}
        for entry in given:
            key, equals, value = entry.rpartition("=")
            try:
                if not key and (equals or not form.startswith("[")):
                    raise ValueError(entry)
                values[key or "*"] = convert(value)
            except ValueError as error:
                raise click.BadParameter(f"{entry!r} is not of the form {form}") from error
        return values

    return click.option(flag, name, metavar=form, multiple=True, callback=parse, help=help)


def _all(*decorators: _Decorator) -> Callable[[_Command], _Command]:
    def apply(command: _Command) -> _Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _flag(*names: str, help: str) -> _Decorator:
    """Is None unless given, so that a config file can set it."""
    return click.option(*names, is_flag=True, default=None, help=help)


pipeline = _all(
    click.option("--skip", metavar="LIST", multiple=True, help="Passes to leave out."),
    click.option(
        "--plugin", "plugins", type=FILE, multiple=True, help="A Python file with custom passes."
    ),
    click.option(
        "--target",
        type=click.Choice(["cpu", "portable"]),
        help="cpu: with generated kernels (default). portable: one flat model for any runtime.",
    ),
    click.option("--remarks", is_flag=True, help="Say why ops were not batched or fused."),
)

building = _all(
    click.option(
        "--passes", metavar="LIST", help="The pipeline, as in simplify,batchmm{min_side=8}."
    ),
    click.option(
        "--library/--no-library", default=None, help="Build the kernel library (default)."
    ),
    click.option(
        "--arch", metavar="LIST", help="Build for avx512, avx2 or baseline. Default: this machine."
    ),
)

reading = _all(
    _assignments("--shape", "shapes", "NAME=1x3x8", parse_shape, "Fix an input's shape."),
    _assignments("--dim", "dims", "NAME=SIZE", int, "Fix a dynamic dim."),
    click.option("--weights", type=FILE, help="For TorchScript IR: an .npz or .safetensors file."),
    _assignments("--dtype", "dtypes", "[NAME=]TYPE", str, "For TorchScript IR: an input's type."),
)

editing = _all(
    click.option(
        "--outputs", metavar="NAME", multiple=True, help="Keep only these outputs or inner values."
    ),
    click.option("--start-at", metavar="NAME", multiple=True, help="Make an inner value an input."),
    _flag("--freeze-initializers", help="Take the inputs that have defaults for constants."),
    _flag("--trust-dim-names", help="Take the inputs' dims of one name to be equal."),
    click.option("--opset", type=click.IntRange(7), help="Convert to this opset first."),
)

running = _all(
    click.option(
        "--inputs",
        type=FILE,
        multiple=True,
        help="An .npz file, NAME=FILE.npy, or a test_data_set folder. By default, generated.",
    ),
    click.option("--seed", type=click.IntRange(0), help="For generated inputs."),
    click.option("--provider", type=click.Choice(["cpu", "cuda"]), help="Default: cpu."),
    _flag("--tf32/--no-tf32", help="Let CUDA multiply in TF32."),
    click.option(
        "--custom-ops", type=FILE, multiple=True, help="A custom-op library that the model needs."
    ),
)

strict = _flag("--strict/--no-strict", help="Exit 2 if the verdict is inconclusive or unchecked.")

judging = _all(
    _assignments("--rtol", "rtol", "[OUTPUT=]X", float, "Replace the measured tolerance."),
    _assignments("--atol", "atol", "[OUTPUT=]X", float, "Replace the measured tolerance."),
    strict,
)

trust_library = click.option(
    "--trust-library", is_flag=True, help="Load a model's library though someone else built it."
)

json_report = click.option("--json", "json_file", type=FILE, help="Write the results as JSON.")

common = _all(
    click.option("--config", type=FILE, help="Default: graphpass.toml, or pyproject.toml."),
    click.option("--no-config", is_flag=True, help="Read no config file."),
    click.option("-q", "--quiet", is_flag=True, help="Show no progress."),
    click.option("--debug", is_flag=True, expose_value=False, help="Show tracebacks."),
)
