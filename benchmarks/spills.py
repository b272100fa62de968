"""Compiles each kernel that the target cuda makes for a zoo, for every GPU. It needs none.

The exit status is 1 if a kernel spills registers.
"""

from __future__ import annotations

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from measuring import print_header, print_row, zoo_parser
from zoo import ZOO

import graphpass
from graphpass.backends.cuda.backend import DEFAULT_GPUS
from graphpass.backends.cuda.nvrtc import compile_one


def resources(source: str, gpu: str) -> tuple[int, int]:
    """Return the most registers of an entry point, and the bytes that all of them spill."""
    log = compile_one(source, gpu).log
    registers, spills = re.findall(r"Used (\d+) reg", log), re.findall(r"(\d+) bytes spill", log)
    return max(map(int, registers)), sum(map(int, spills))


def main() -> int:
    arguments = zoo_parser(__doc__).parse_args()
    print_header("Model", "Kernels", "Most registers", "Spilled bytes")
    total = 0
    for name in arguments.names or ZOO:
        *_, lowered = graphpass.dump(arguments.zoo / name / "model.onnx", target="cuda")
        sources = re.split(r"(?=#include)", lowered.c_source())[1:]
        with ThreadPoolExecutor() as pool:
            found = list(pool.map(lambda job: resources(*job), product(sources, DEFAULT_GPUS)))
        spilled = sum(spills for _, spills in found)
        print_row(name, len(sources), max((used for used, _ in found), default=0), spilled)
        total += spilled
    return 1 if total else 0


if __name__ == "__main__":
    sys.exit(main())
