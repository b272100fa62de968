"""The `graphpass` command, and what each kind of failure does to it.

Commands import the library only when they run, so that `--help` answers at once.
"""

from __future__ import annotations

import os
import signal
import sys
import traceback
import warnings
from typing import NoReturn

import click

import graphpass

from .bench import bench
from .check import check
from .dump import dump
from .exits import Exit
from .grad import grad
from .optimize import optimize
from .terminal import complain, warn


@click.group(
    commands=[optimize, check, dump, bench, grad],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 done, 1 numerics differ, 2 bad input or usage, 3 a fault of graphpass.",
)
@click.version_option(graphpass.__version__, prog_name="graphpass")
@click.option("--debug", is_flag=True, expose_value=False, help="Show tracebacks.")
def cli() -> None:
    """Optimize ONNX models with generated kernels, and check that the results hold."""


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _terminate)
    warnings.showwarning = lambda message, *details, **named: warn(str(message))
    sys.exit(run(sys.argv[1:]))


def _terminate(number: int, frame: object) -> NoReturn:
    sys.exit(128 + number)  # unwinds, which removes the scratch files


def run(arguments: list[str]) -> int:
    try:
        status = cli.main(arguments, prog_name="graphpass", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        return Exit.BAD_INPUT
    except (click.Abort, KeyboardInterrupt):
        return 128 + signal.SIGINT
    except (BrokenPipeError, SystemExit) as stop:
        # click turns a closed pipe into an exit status of 1, which here means something else.
        if isinstance(stop, SystemExit) and stop.code != 1:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.__stdout__.fileno() if sys.__stdout__ else 1)
        return Exit.CLOSED_PIPE
    except Exception as error:
        if "--debug" in arguments:
            traceback.print_exc()
        return _report(error)
    return int(status or Exit.DONE)


def _report(error: Exception) -> Exit:
    if isinstance(error, graphpass.MismatchError):
        complain(str(error))
        return Exit.DIFFERENT
    if isinstance(error, graphpass.InternalError):
        complain(f"{error}. This is a fault of graphpass; --debug shows where")
        return Exit.FAULT
    if isinstance(error, graphpass.GraphpassError | OSError):
        complain(str(error))
        return Exit.BAD_INPUT
    cause = "out of memory" if isinstance(error, MemoryError) else f"unexpected {error!r}"
    complain(f"{cause}. This is a fault of graphpass; --debug shows where")
    return Exit.FAULT
