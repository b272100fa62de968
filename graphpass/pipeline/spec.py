"""Pipelines written as text: `simplify,batchmm{min_side=8,min_tree=4},fuse`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from graphpass.errors import InputError, suggestion
from graphpass.passes.base import FixedPoint
from graphpass.pipeline.manager import NamedPass
from graphpass.pipeline.options import OptionValue, configure
from graphpass.pipeline.plugins import CustomPassAdapter, Plugin, custom_passes
from graphpass.pipeline.registry import PASSES

CUSTOM = "custom"
"""Stands in a pipeline for every custom pass that it does not name."""

_ENTRY = re.compile(r"\s*(?P<name>[^\s,{}]+)\s*(?:\{(?P<options>[^{}]*)\})?\s*(?:,|$)")
_OPTION = re.compile(r"[\s,]*(?P<key>[^\s,=]+)(?:\s*=\s*(?P<value>[^\s,]*))?")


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
    ) -> list[NamedPass]:
        """Parse the text. `options` apply to each run of a pass, unless the text says otherwise."""
        skipped = {member for name in skip for member in self._members(name, named=())}
        defaults = options or {}
        for name, values in defaults.items():
            configure(name, self.kinds[self._known(name)], values)
        entries = list(_entries(text))
        pipeline = []
        for entry, given in entries:
            for name in self._members(entry, named=[name for name, _ in entries]):
                action = configure(name, self.kinds[name], {**defaults.get(name, {}), **given})
                if name not in skipped:
                    pipeline.append(self._named(name, action, skipped))
        return pipeline

    def _named(self, name: str, action: Any, skipped: Container[str]) -> NamedPass:
        if name in self.custom:
            return NamedPass(name, CustomPassAdapter(name, action), is_custom=True)
        if not isinstance(action, FixedPoint):
            return NamedPass(name, action)
        names = {kind: name for name, kind in PASSES.items()}
        inner = (NamedPass(names[type(member)], member) for member in action.members())
        return NamedPass(name, action, tuple(m for m in inner if m.name not in skipped))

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
