"""The `graphpass` command, and what each kind of failure does to it.

Commands import the library only when they run, so that `--help` answers at once.
"""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import os
import signal
import sys
import traceback
import warnings
from pathlib import Path
from typing import NoReturn

import click

import graphpass

from .bench import bench
from .check import check
from .dump import dump
from .exits import Exit
from .grad import grad
from .optimize import optimize
from .terminal import WarningHandler, complain, say, warn


@click.group(
    commands=[optimize, check, dump, bench, grad],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="The exit status is 0 when done, 1 if the numerics differ, 2 for bad input, usage or "
    "environment, and 3 for a fault of graphpass.",
)
@click.version_option(graphpass.__version__, prog_name="graphpass")
@click.option("--debug", is_flag=True, expose_value=False, help="Show tracebacks.")
def cli() -> None:
    """Optimize ONNX models with generated kernels, and check that the results hold."""


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _terminate)
    warnings.showwarning = lambda message, *details, **named: warn(str(message))
    logging.basicConfig(handlers=[WarningHandler()])
    _prepare_streams()
    status = run(sys.argv[1:])
    _drop_unwritable_output()
    gc.freeze()  # The last collections would take a fifth of a second.
    sys.exit(status)


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # the caller has closed it
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, in any code page


def _drop_unwritable_output() -> None:
    """Python would try it once more at the end, and replace the exit status with its own."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _terminate(number: int, frame: object) -> NoReturn:
    sys.exit(128 + number)  # unwinds, which removes the scratch files


def run(arguments: list[str]) -> int:
    try:
        status = cli.main(arguments, prog_name="graphpass", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show(usage := io.StringIO())
        with contextlib.suppress(OSError):
            say(usage.getvalue())
        return Exit.BAD_INPUT
    except (click.Abort, KeyboardInterrupt):
        return 128 + signal.SIGINT
    except (BrokenPipeError, SystemExit) as stop:
        # click turns a closed pipe into an exit status of 1, which here means something else.
        if isinstance(stop, SystemExit) and stop.code != 1:
            raise
        return Exit.CLOSED_PIPE
    except Exception as error:
        status, message = _diagnose(error)
        with contextlib.suppress(OSError):  # the status still tells, if stderr cannot be written
            if "--debug" in arguments:
                say(traceback.format_exc())
            complain(message)
    return int(status or Exit.DONE)


def _diagnose(error: Exception) -> tuple[Exit, str]:
    if isinstance(error, graphpass.MismatchError):
        return Exit.DIFFERENT, str(error)
    if isinstance(error, graphpass.InternalError):
        cause = str(error)
    elif isinstance(error, graphpass.GraphpassError | OSError):
        return Exit.BAD_INPUT, str(error)
    else:
        cause = "out of memory" if isinstance(error, MemoryError) else f"unexpected {error!r}"
    return Exit.FAULT, f"{cause}. This is a fault of graphpass; --debug shows where"
