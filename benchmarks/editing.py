"""Each model's dump: its size, the time to load it, its check, and where a changed op is found."""

from __future__ import annotations

import re
import time
from pathlib import Path

from measuring import model_folders, print_header, print_row, zoo_parser

import graphpass

CHANGES = {"Add": "Sub", "Mul": "Add", "Relu": "Abs", "Sigmoid": "Tanh", "LogSoftmax": "Softmax"}
CHANGES["com.microsoft.BiasGelu"] = "com.microsoft.FastGelu"
NODE = re.compile(rf'(?m)"?([^ "]+)"? = ({"|".join(CHANGES)}) .*# float(?:16)?\[.*(?<!,1)\]')
"""An Add of one number for each row is a norm's epsilon, whose sign is lost in rounding."""


def changed(text: str) -> tuple[str, str] | None:
    """Change the middle one of the ops on floats that have a stand-in, and name its result."""
    if not (sites := list(NODE.finditer(text))):
        return None
    site = sites[len(sites) // 2]
    return text[: site.start(2)] + CHANGES[site[2]] + text[site.end(2) :], site[1]


def main() -> None:
    print_header("Model", "kB", "Seconds to load", "Check", "Changed op")
    for folder in model_folders(zoo_parser(__doc__).parse_args()):
        model, dump = Path(folder, "model.onnx"), Path(folder, "model.onnxtxt")
        dump.write_text(text := next(graphpass.dump(model)).text(), "utf-8")
        start = time.perf_counter()
        next(graphpass.dump(dump))
        seconds, size = time.perf_counter() - start, dump.stat().st_size
        verdict, found = graphpass.check(model, dump).verdict, "none to change"
        if (change := changed(text)) is not None:
            dump.write_text(change[0], "utf-8")
            report = graphpass.check(model, dump)
            place = report.failure and report.failure.divergence
            found = "found" if place and place.value == change[1] else report.summary()
            if report.saved_inputs:
                report.saved_inputs.unlink()
        dump.unlink()
        print_row(folder.name, f"{size / 1e3:.0f}", f"{seconds:.1f}", verdict, found)


if __name__ == "__main__":
    main()
