"""Dividing a kernel's instructions among passes over a row.

A reduction needs a pass of its own before anything can use it. What varies along the row is
computed again in each pass that needs it, from data that the first pass has left in the cache.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from graphpass.kernels.loop import Apply, First, Kernel, Load, Reduce


@dataclass(frozen=True)
class Schedule:
    """One pass. The last has no reductions, and stores the results."""

    before: list[int]
    """The registers that are the same for the whole row, and that can be computed by now."""
    firsts: dict[int, list[int]]
    """For each `First` in `before`, the registers to compute at the start of the row."""
    inside: list[int]
    reductions: dict[int, Reduce]


def schedule(kernel: Kernel) -> list[Schedule]:
    instructions = kernel.instructions
    ready: list[int] = []
    varying: set[int] = set()
    for register, item in enumerate(instructions):
        sources = item.operands if isinstance(item, Apply) else ()
        after = [ready[item.operand] + 1] if isinstance(item, Reduce) else []
        if isinstance(item, First):
            after = [ready[item.operand]]
        ready.append(max([*after, *(ready[source] for source in sources)], default=0))
        if isinstance(item, Load) or varying.intersection(sources):
            varying.add(register)

    def needed_for(results: Iterable[int]) -> list[int]:
        needed = varying.intersection(results)
        for register in sorted(varying, reverse=True):
            if register in needed and isinstance(item := instructions[register], Apply):
                needed.update(varying.intersection(item.operands))
        return sorted(needed)

    reduces = {r: item for r, item in enumerate(instructions) if isinstance(item, Reduce)}
    stored = [store.register for output in kernel.outputs for store in output.stores]
    passes = []
    for number in range(max(ready) + 1):
        own = {r: reduce for r, reduce in reduces.items() if ready[r] == number + 1}
        known = [r for r, when in enumerate(ready) if when == number and r not in reduces]
        results = [reduce.operand for reduce in own.values()] or stored
        before = [r for r in known if r not in varying]
        firsts = {
            r: needed_for([item.operand])
            for r in before
            if isinstance(item := instructions[r], First)
        }
        passes.append(Schedule(before, firsts, needed_for(results), own))
    return passes
