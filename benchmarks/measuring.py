"""What the benchmarks share."""

from __future__ import annotations

import argparse
import platform
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

# Linux hands a parent's peak memory down to its child, so a small process stands between them.
_LAUNCHER = """
import os, subprocess, sys
process = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(process.pid, 0)
print(status, usage.ru_maxrss)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_megabytes: float
    succeeded: bool


def run_python(*arguments: object) -> Cost:
    """The peak is that of the process, or of one of its own children if that is higher."""
    command = [sys.executable, "-Sc", _LAUNCHER, sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    status, kilobytes = map(int, subprocess.check_output(command).split())
    return Cost(time.perf_counter() - start, kilobytes * 1024 / 1e6, status == 0)


def cpu_name() -> str:
    """A virtual machine hides the generation from the name, so the family and model follow it."""
    info = Path("/proc/cpuinfo")
    pattern = r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.*)"
    found = re.search(pattern, info.read_text()) if info.exists() else None
    if found is None:
        return platform.processor() or platform.machine()
    return f"{found[3]} (family {found[1]}, model {found[2]})"


def zoo_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "zoo", type=Path, help="the folder that zoo.py, deployed.py and served.py wrote"
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every model")
    return parser


def model_folders(arguments: argparse.Namespace) -> list[Path]:
    found = sorted(path.parent for path in arguments.zoo.glob("*/model.onnx"))
    return [arguments.zoo / name for name in arguments.names] or found


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))
