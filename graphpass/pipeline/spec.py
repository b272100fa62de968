"""Pipelines written as text: `simplify,batchmm{min_side=8,min_tree=4},fuse`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from graphpass.errors import InputError, suggestion
from graphpass.passes.base import Pass
from graphpass.passes.simplify import Simplify
from graphpass.pipeline.options import OptionValue, configure
from graphpass.pipeline.plugins import CustomPass, Plugin, custom_passes
from graphpass.pipeline.registry import PASSES

CUSTOM = "custom"
"""Stands in a pipeline for every custom pass that it does not name."""

_ENTRY = re.compile(r"\s*(?P<name>[^\s,{}]+)\s*(?:\{(?P<options>[^{}]*)\})?\s*(?:,|$)")
_OPTION = re.compile(r"[\s,]*(?P<key>[^\s,=]+)(?:\s*=\s*(?P<value>[^\s,]*))?")


class Step(NamedTuple):
    name: str
    action: Pass


class Catalog:
    """The passes that a pipeline can name."""

    def __init__(self, plugins: Iterable[Plugin] = ()) -> None:
        self.custom = custom_passes(plugins, reserved=[*PASSES, CUSTOM])
        self.kinds: dict[str, type] = {**PASSES, **self.custom}

    def description(self, name: str) -> str:
        return inspect.cleandoc(self.kinds[name].__doc__ or "").partition("\n")[0]

    def pipeline(
        self,
        text: str,
        skip: Iterable[str] = (),
        options: Mapping[str, Mapping[str, OptionValue]] | None = None,
    ) -> list[Step]:
        """`options` apply to each run of a pass, unless the text says otherwise."""
        skipped = {member for name in skip for member in self._members(name, named=())}
        defaults = options or {}
        for name, values in defaults.items():
            configure(name, self.kinds[self._known(name)], values)
        entries = list(_entries(text))
        steps = []
        for entry, given in entries:
            for name in self._members(entry, named=[name for name, _ in entries]):
                action = configure(name, self.kinds[name], {**defaults.get(name, {}), **given})
                if isinstance(action, Simplify):
                    action = action.without(self.kinds[name] for name in skipped)
                if name not in skipped:
                    is_custom = name in self.custom
                    steps.append(Step(name, CustomPass(name, action) if is_custom else action))
        return steps

    def _members(self, name: str, named: Iterable[str]) -> list[str]:
        if name == CUSTOM:
            return [member for member in self.custom if member not in named]
        return [self._known(name)]

    def _known(self, name: str) -> str:
        if name not in self.kinds:
            raise InputError(f"there is no pass named {name!r}. {suggestion(name, self.kinds)}")
        return name


def _entries(text: str) -> Iterator[tuple[str, dict[str, str]]]:
    position, text = 0, text.strip()
    while position < len(text):
        entry = _ENTRY.match(text, position)
        options = entry["options"] or "" if entry else ""
        if entry is None or _OPTION.sub("", options).strip(", \t\r\n"):
            raise InputError(
                f"cannot read the pipeline from {text[position:]!r} on. "
                "Write it like this: simplify,batchmm{min_side=8},fuse"
            )
        position = entry.end()
        found = _OPTION.finditer(options)
        yield entry["name"], {o["key"]: "true" if o["value"] is None else o["value"] for o in found}
