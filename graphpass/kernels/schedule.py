"""A schedule divides a kernel's instructions among loops over a row.

A reduction needs a loop of its own before anything can use it. What varies along the row is
computed again in each loop that needs it, from data that the first has left in the cache. Only a
costly value is kept, in the row of an output that the last loop then overwrites.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from graphpass.kernels.expressions import CHEAP_PRIMITIVES
from graphpass.kernels.loop import Apply, First, Instruction, Kernel, Load, Reduce, RowLength
from graphpass.kernels.types import FLOAT, Scalar

MAX_HOISTED = 8


@dataclass(frozen=True)
class RowLoop:
    """One loop over the row. The last has no reductions, and stores the results."""

    before: list[int]
    """The registers that are the same for the whole row, and can be computed by now."""
    firsts: dict[int, list[int]]
    """Each `First` in `before` needs these registers, at the start of the row."""
    inside: list[int]
    reductions: dict[int, Reduce]
    reused: int | None
    """The register of `inside` that is read from the spare store, where an earlier loop left it."""
    kept: int | None
    """The register that this loop leaves there."""


def is_costly(item: Instruction) -> bool:
    return isinstance(item, Apply) and item.primitive not in CHEAP_PRIMITIVES


def needed_for(kernel: Kernel, results: Iterable[int], given: Collection[int | None]) -> list[int]:
    """Return the registers that the results are computed from, back to those that are given."""
    needed = set(results)
    for register in range(max(needed, default=0), -1, -1):
        item = kernel.instructions[register]
        if register in needed and register not in given and isinstance(item, Apply):
            needed.update(item.operands)
    return sorted(needed)


def spare_store(kernel: Kernel) -> int | None:
    """Return the position of a store that can hold a row of floats until the last loop."""
    stores = kernel.stores
    if len({store.loads for _, store in stores}) > 1:
        # At some sizes, the others would be computed without it.
        return None
    return next((n for n, (storage, _) in enumerate(stores) if storage == FLOAT), None)


def hoistable(kernel: Kernel) -> dict[int, list[int]]:
    """Return the costly registers that may have fewer elements than a store, with their loads.

    Where that turns out so, the kernel computes them ahead, and not for each element of the store.
    """
    extents = [set(store.loads) for _, store in kernel.stores]
    found: dict[int, list[int]] = {}
    for register, item in enumerate(kernel.instructions):
        if not is_costly(item) or len(found) == MAX_HOISTED:
            continue
        sources = {r: kernel.instructions[r] for r in needed_for(kernel, [register], ())}
        loads = {r: source for r, source in sources.items() if isinstance(source, Load)}
        reads_anchor = any(load.input == len(kernel.inputs) for load in loads.values())
        reads_row = any(isinstance(s, Reduce | First | RowLength) for s in sources.values())
        is_smaller = any(loads.keys() < extent for extent in extents)
        if loads and is_smaller and not reads_anchor and not reads_row:
            found[register] = list(loads)
    return found


def schedule(kernel: Kernel, may_keep: bool = True) -> list[RowLoop]:
    instructions = kernel.instructions
    ready: list[int] = []
    varying: set[int] = set()
    for register, item in enumerate(instructions):
        ready.append(_earliest_loop(item, ready))
        if isinstance(item, Load) or (isinstance(item, Apply) and varying & set(item.operands)):
            varying.add(register)

    def varying_for(results: Iterable[int], given: int | None = None) -> list[int]:
        return [r for r in needed_for(kernel, results, [given]) if r in varying]

    def worth_keeping(inside: list[int], later: list[int], held: int | None) -> int | None:
        """Return the last value that saves the later loops costly work, and can replace `held`."""
        for register in reversed(inside):
            is_float = instructions[register].dtype == Scalar.F32
            work = (r for r in varying_for([register], held) if r != held)
            if is_float and any(is_costly(instructions[r]) for r in work):
                still_needed = varying_for(later, register)
                if register in still_needed and held not in still_needed:
                    return register
        return None

    reduces = {r: item for r, item in enumerate(instructions) if isinstance(item, Reduce)}
    firsts = {r: item for r, item in enumerate(instructions) if isinstance(item, First)}
    stored = [store.register for _, store in kernel.stores]
    can_keep = may_keep and spare_store(kernel) is not None
    loops = []
    held = None
    for number in range(max(ready) + 1):
        own = {r: reduce for r, reduce in reduces.items() if ready[r] == number + 1}
        known = [r for r, when in enumerate(ready) if when == number and r not in reduces]
        before = [r for r in known if r not in varying]
        at_start = {r: varying_for([firsts[r].operand]) for r in before if r in firsts}
        inside = varying_for([reduce.operand for reduce in own.values()] or stored, held)
        later = [reduce.operand for r, reduce in reduces.items() if ready[r] > number + 1]
        kept = worth_keeping(inside, later + stored, held) if own and can_keep else None
        loops.append(RowLoop(before, at_start, inside, own, held if held in inside else None, kept))
        if kept is not None:
            held = kept
    return loops


def _earliest_loop(item: Instruction, ready: list[int]) -> int:
    """Return the first loop that can use the result, given that of each earlier register."""
    if isinstance(item, Apply):
        return max(ready[operand] for operand in item.operands)
    if isinstance(item, Reduce):
        return ready[item.operand] + 1
    if isinstance(item, First):
        return ready[item.operand]
    return 0
