"""This module orders a region's stages, and places images so that a Concat has nothing to copy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from graphpass.backends.cpu.families.region.stages import Kind, Stage
from graphpass.backends.cpu.layouts import PANEL


def scheduled(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    rejoined = [_with_slices_rejoined(stage, stages) for stage in stages]
    return tuple(_hosted(_in_chains(rejoined)))


def _with_slices_rejoined(concat: Stage, stages: Sequence[Stage]) -> Stage:
    """Let a Concat read an image whole, where it reads all of its slices in their order."""
    if concat.kind != Kind.CONCAT:
        return concat
    inputs: list[int] = []
    for part in concat.inputs:
        inputs.append(part)
        if stages[part].kind != Kind.SLICE:
            continue
        (whole,) = stages[part].inputs
        end = stages[whole].channels
        for count, earlier in enumerate((stages[i] for i in reversed(inputs)), 1):
            is_slice = earlier.kind == Kind.SLICE and earlier.inputs == (whole,)
            if not is_slice or earlier.first_channel + earlier.channels != end:
                break
            end = earlier.first_channel
            if end == 0:
                inputs[-count:] = [whole]
                break
    return replace(concat, inputs=tuple(inputs))


def _in_chains(stages: Sequence[Stage]) -> list[Stage]:
    """Put each stage right before its only reader, if it is that one's first input.

    The kernel can then run the two together. Slices that nothing reads are dropped.
    """
    live = {index for index, stage in enumerate(stages) if stage.kind == Kind.EXPORT}
    for index in reversed(range(len(stages))):
        if index in live:
            live.update(stages[index].inputs)
    readers = Counter(source for index in live for source in stages[index].inputs)
    firsts = (source for index in live for source in stages[index].inputs[:1])
    deferred = {source for source in firsts if readers[source] == 1}

    order: list[int] = []
    for index in sorted(live - deferred):
        chain = [index]
        while (inputs := stages[chain[-1]].inputs) and inputs[0] in deferred:
            chain.append(inputs[0])
        order += reversed(chain)
    position = {index: new for new, index in enumerate(order)}
    return [
        replace(stages[index], inputs=tuple(position[source] for source in stages[index].inputs))
        for index in order
    ]


def _hosted(stages: list[Stage]) -> list[Stage]:
    """Have each part of a Concat computed in its place there, if that starts a panel.

    A part may write up to the end of its last panel. The parts that are copied come later.
    """
    for index, concat in enumerate(stages):
        channel = 0
        for source in concat.inputs if concat.kind == Kind.CONCAT else ():
            part = stages[source]
            if channel % PANEL == 0 and not part.host and part.kind != Kind.SLICE:
                stages[source] = replace(part, host=index, host_channel=channel)
            channel += part.channels
    return stages
