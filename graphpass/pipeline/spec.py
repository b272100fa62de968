"""Pipelines written as text: `simplify,batchmm{min_side=8,min_tree=4},fuse`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from graphpass.errors import InputError, suggestion
from graphpass.passes.base import FixedPoint
from graphpass.pipeline.manager import NamedPass
from graphpass.pipeline.options import OptionValue, configure
from graphpass.pipeline.plugins import CustomPassAdapter, Plugin, custom_passes, table_of
from graphpass.pipeline.registry import PASSES

CUSTOM = "custom"
"""Stands in a pipeline for every custom pass that it does not name."""

_Entry: TypeAlias = tuple[str, dict[str, str]]
_ENTRY = re.compile(r"\s*(?P<name>[^\s,{}]+)\s*(?:\{(?P<options>[^{}]*)\})?\s*(?:,|$)")
_OPTION = re.compile(r"[\s,]*(?P<key>[^\s,=]+)(?:\s*=\s*(?P<value>[^\s,]*))?")


class Catalog:
    """The passes that a pipeline can name."""

    def __init__(self, plugins: Iterable[Plugin] = ()) -> None:
        self._plugins = [table_of(plugin) for plugin in plugins]
        self.custom = custom_passes(self._plugins, reserved=[*PASSES, CUSTOM])
        self.kinds: dict[str, type] = {**PASSES, **self.custom}

    def description(self, name: str) -> str:
        return inspect.cleandoc(self.kinds[name].__doc__ or "").partition("\n")[0]

    def pipeline(
        self,
        text: str,
        skip: Iterable[str] = (),
        options: Mapping[str, Mapping[str, OptionValue]] | None = None,
        before: Iterable[str] = (),
        after: Iterable[str] = (),
    ) -> list[NamedPass]:
        """Parse the text. `options` apply to each run of a pass, unless the text says otherwise.

        `before` and `after` insert passes, as in `fuse=mine{size=2},cse`.
        """
        skipped = {member for name in skip for member in self._members(name, named=())}
        defaults = options or {}
        for name, values in defaults.items():
            configure(name, self.kinds[self._known(name)], values)
        entries = _inserted(list(_entries(text)), before, after)
        pipeline, reached = [], set(skipped)
        for entry, given in entries:
            for name in self._members(entry, named=[name for name, _ in entries]):
                action = configure(name, self.kinds[name], {**defaults.get(name, {}), **given})
                reached.add(name)
                if name not in skipped:
                    pipeline.append(self._named(name, action, skipped))
        if entries:
            self._refuse_idle(reached, defaults)
        return pipeline

    def _refuse_idle(self, reached: set[str], configured: Container[str]) -> None:
        """Whoever loads a plugin, or sets the options of a custom pass, expects it to run."""
        idle = [name for table in self._plugins if reached.isdisjoint(table) for name in table]
        idle += [name for name in self.custom if name in configured and name not in reached]
        if idle:
            raise InputError(
                f"the custom pass {idle[0]} would never run, as the pipeline names neither it nor "
                f"{CUSTOM}. Add it, as with --after simplify={idle[0]}, or pass --skip {idle[0]}"
            )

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


def _inserted(entries: list[_Entry], before: Iterable[str], after: Iterable[str]) -> list[_Entry]:
    """An insertion goes beside the first run of its pass. Those at one place keep their order."""
    names = [name for name, _ in entries]
    places: list[list[_Entry]] = [[] for _ in range(len(entries) + 1)]
    for offset, insertions in ((1, after), (0, before)):
        for insertion in insertions:
            beside, equals, text = (part.strip() for part in insertion.partition("="))
            if not equals or not text:
                raise InputError(f"{insertion!r} is not of the form PASS=LIST, as in fuse=cse")
            if beside not in names:
                raise InputError(
                    f"the pipeline has no pass {beside!r}. {suggestion(beside, names)}"
                )
            places[names.index(beside) + offset] += _entries(text)
    return [each for at, new in enumerate(places) for each in (*new, *entries[at : at + 1])]


def _entries(text: str) -> Iterator[_Entry]:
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
