"""A layer that may multiply in fewer bits carries a mark, until a kernel takes it."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.state import Key
from graphpass.passes.weights import stored_weight

WIDE = 32


@dataclass
class Mark:
    bits: int
    taken: int = WIDE
    """A kernel leaves here the bits that it multiplies in."""


MARK: Key[Mark] = Key("bits", lambda mark: str(mark.bits))
"""It is set on a stored weight, or on the Softmax or the single op of an attention."""
APPROXIMATE: Key[bool] = Key("approximate")
"""A model with a marked layer is judged by an error budget, and no longer element by element."""


def mark_of(holder: ir.Node | ir.Value) -> Mark | None:
    marked = stored_weight(holder) if isinstance(holder, ir.Value) else holder
    return None if marked is None else MARK.get(marked)


def take_bits(holder: ir.Node | ir.Value, least: int = 8) -> int:
    """Return the bits for a kernel that can go down to `least`, and note that it has them."""
    if (mark := mark_of(holder)) is None:
        return WIDE
    mark.taken = max(mark.bits, least)
    return mark.taken
