"""Pipelines written as text: `simplify,batchmm{min_side=8,min_tree=4},fuse`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from graphpass.errors import InputError, suggestion
from graphpass.passes.base import Pass
from graphpass.passes.simplify import Simplify
from graphpass.pipeline.registry import PASSES

_ENTRY = re.compile(r"\s*(?P<name>[^\s,{}]+)\s*(?:\{(?P<options>[^{}]*)\})?\s*(?:,|$)")
_OPTION = re.compile(r"[\s,]*(?P<key>[^\s,=]+)(?:\s*=\s*(?P<value>[^\s,]*))?")


class Step(NamedTuple):
    name: str
    action: Pass


def parse_pipeline(text: str, skip: Iterable[str] = ()) -> list[Step]:
    skipped = {_known(name) for name in skip}
    steps: list[Step] = []
    position, text = 0, text.strip()
    while position < len(text):
        entry = _ENTRY.match(text, position)
        if entry is None:
            raise InputError(
                f"cannot read the pipeline from {text[position:]!r} on. "
                "Write it like this: simplify,batchmm{min_side=8},fuse"
            )
        position = entry.end()
        name = _known(entry["name"])
        action = PASSES[name](**_options(name, entry["options"] or ""))
        if isinstance(action, Simplify):
            action = action.without(PASSES[name] for name in skipped)
        if name not in skipped:
            steps.append(Step(name, action))
    return steps


def option_names(name: str) -> list[str]:
    kind: Any = PASSES[name]
    return [field.name for field in dataclasses.fields(kind) if not field.name.startswith("_")]


def _known(name: str) -> str:
    if name not in PASSES:
        raise InputError(f"there is no pass named {name!r}. {suggestion(name, PASSES)}")
    return name


def _options(name: str, text: str) -> dict[str, int]:
    known, options = option_names(name), {}
    for option in _OPTION.finditer(text):
        key, value = option["key"].replace("-", "_"), option["value"] or ""
        if not known:
            raise InputError(f"the pass {name} takes no options")
        if key not in known:
            raise InputError(f"the pass {name} has no option {key!r}. {suggestion(key, known)}")
        if not re.fullmatch(r"[0-9]{1,18}", value):
            raise InputError(f"{name}'s option {key} needs a whole number, as in {key}=8")
        options[key] = int(value)
    if leftover := _OPTION.sub("", text).strip(", \t\r\n"):
        raise InputError(f"cannot read {leftover!r} in the options of {name}")
    return options
