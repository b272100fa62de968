"""A schedule divides a kernel's instructions among loops over a row.

A reduction needs a loop of its own before anything can use it. What varies along the row is
computed again in each loop that needs it, from data that the first has left in the cache.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from graphpass.kernels.loop import Apply, First, Instruction, Kernel, Load, Reduce


@dataclass(frozen=True)
class RowLoop:
    """One loop over the row. The last has no reductions, and stores the results."""

    before: list[int]
    """These registers are the same for the whole row, and can be computed by now."""
    firsts: dict[int, list[int]]
    """Each `First` in `before` needs these registers, at the start of the row."""
    inside: list[int]
    reductions: dict[int, Reduce]


def schedule(kernel: Kernel) -> list[RowLoop]:
    instructions = kernel.instructions
    ready: list[int] = []
    varying: set[int] = set()
    for register, item in enumerate(instructions):
        ready.append(_earliest_loop(item, ready))
        if isinstance(item, Load) or (isinstance(item, Apply) and varying & set(item.operands)):
            varying.add(register)

    def needed_for(results: Iterable[int]) -> list[int]:
        needed = varying.intersection(results)
        for register in sorted(varying, reverse=True):
            if register in needed and isinstance(item := instructions[register], Apply):
                needed.update(varying.intersection(item.operands))
        return sorted(needed)

    reduces = {r: item for r, item in enumerate(instructions) if isinstance(item, Reduce)}
    firsts = {r: item for r, item in enumerate(instructions) if isinstance(item, First)}
    stored = [store.register for output in kernel.outputs for store in output.stores]
    loops = []
    for number in range(max(ready) + 1):
        own = {r: reduce for r, reduce in reduces.items() if ready[r] == number + 1}
        known = [r for r, when in enumerate(ready) if when == number and r not in reduces]
        before = [r for r in known if r not in varying]
        at_start = {r: needed_for([firsts[r].operand]) for r in before if r in firsts}
        results = [reduce.operand for reduce in own.values()] or stored
        loops.append(RowLoop(before, at_start, needed_for(results), own))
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
