"""Typed state that passes attach to the IR for one another, and that `dump` prints.

    SOURCE_OPS: Key[int] = Key("source_ops")

    SOURCE_OPS.set(function, 12)    # dump shows `# source_ops = 12`
    SOURCE_OPS.get(function)        # 12, or None where it is not set

The state lives in onnx-ir's `meta`, so it follows a node through `clone` and is never saved.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import onnx_ir as ir

_T = TypeVar("_T")

Holder: TypeAlias = ir.Model | ir.Function | ir.Graph | ir.Node | ir.Value


def _plain(item: object) -> str:
    if isinstance(item, ir.Function | ir.Node | ir.Value):
        return item.name or ""
    return str(item)


@dataclass(frozen=True)
class Key(Generic[_T]):
    """Names one piece of state, and fixes its type."""

    name: str
    show: Callable[[_T], str] | None = _plain
    """Gives the text that `dump` prints. It is None for what only loading and saving read."""

    def set(self, holder: Holder, item: _T) -> None:
        holder.meta[self._slot] = _Entry(self, item)

    def is_set(self, holder: Holder) -> bool:
        return self._slot in holder.meta

    def get(self, holder: Holder) -> _T | None:
        return self.require(holder) if self.is_set(holder) else None

    def require(self, holder: Holder) -> _T:
        """Return the state of a holder that is known to have it."""
        item: _T = holder.meta[self._slot].item
        return item

    def pop(self, holder: Holder) -> _T | None:
        item = self.get(holder)
        holder.meta.pop(self._slot, None)
        return item

    @property
    def _slot(self) -> str:
        return f"graphpass.{self.name}"


class _Entry(NamedTuple):
    key: Key[Any]
    item: Any


def copy_state(source: Holder, target: Holder) -> None:
    for key, item in _entries(source):
        key.set(target, item)


def describe_state(holder: Holder) -> Iterator[str]:
    """Yield `name = text` for each key that is set. A flag shows as its name, if it is on."""
    for key, item in _entries(holder):
        if key.show is None or item is False:
            continue
        yield key.name if item is True else f"{key.name} = {key.show(item)}"


def _entries(holder: Holder) -> list[_Entry]:
    return [entry for entry in holder.meta.values() if isinstance(entry, _Entry)]
