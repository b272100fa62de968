"""`graphpass grad`."""

from __future__ import annotations

from typing import Any

import click

import graphpass

from . import options
from .invocation import Invocation


@click.command()
@click.argument("model", type=options.FILE)
@click.argument("more_wrt", nargs=-1, metavar="")
@click.option(
    "--wrt",
    metavar="NAME...",
    multiple=True,
    required=True,
    help="The inputs or initializers that get gradients. Globs work too.",
)
@click.option("-o", "--output", type=options.FILE, required=True, help="The folder to write to.")
@options.settings_of("grad", without={"wrt"})
@options.remarks
@options.json_report
@options.common
def grad(model: str, more_wrt: tuple[str, ...], output: str, **flags: Any) -> None:
    """Write optimized forward and backward graphs, which run on plain onnxruntime."""
    from .summary import grad_section, pass_sections

    wrt = [*flags.pop("wrt"), *more_wrt]
    run = Invocation("grad", flags, model)
    run.arguments["passes"] = flags["passes"]  # a config file's pipeline is one for inference
    result = run.call(graphpass.grad, *run.read_models(), wrt, output)
    run.write_json(result)
    passes = pass_sections(result.passes, False, flags["remarks"])
    run.show([*passes, grad_section(result)], result.notes)
