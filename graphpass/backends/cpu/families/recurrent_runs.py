"""This module finds the runs of equal steps among the matmuls that read one weight."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import onnx_ir as ir

from graphpass.backends.cpu.families.recurrent_cell import Cells, Step
from graphpass.graph.constants import constant_tensor
from graphpass.graph.walk import is_read_only_by, operand, operands, users
from graphpass.kernels.types import UnsupportedError

Role: TypeAlias = int | Literal["fixed", "sequence"]
"""A cell reads the state of this number, or the same tensor in each step, or another in each."""


@dataclass(frozen=True)
class Run:
    steps: Sequence[Step]
    roles: Sequence[Role]
    """There is one for each value that a step reads."""

    @property
    def nodes(self) -> list[ir.Node]:
        return [node for step in self.steps for node in (step.product, *step.nodes)]


def find_runs(
    cells: Cells, products: Sequence[ir.Node], remark: Callable[[ir.Node, str], None]
) -> Iterator[Run]:
    """Yield the runs of two or more steps, from the last. The products are in order."""
    steps = list(_steps(cells, products, remark))
    links = [_roles(cells, before, step) for before, step in itertools.pairwise(steps)]
    # A step on the border of two runs goes to the later. It is the first steps that are special.
    end = len(steps)
    while end > 1:
        start, roles = end - 1, links[end - 2]
        while roles is not None and start > 0 and links[start - 1] == roles:
            start -= 1
        if roles is not None:
            yield Run(steps[start:end], roles)
        end = start


def _steps(
    cells: Cells, products: Sequence[ir.Node], remark: Callable[[ir.Node, str], None]
) -> Iterator[Step]:
    following = _following(cells, products)
    earlier: list[ir.Value] = []
    for index, product in enumerate(products):
        states = []
        if index + 1 < len(products):
            states = _carried(following[index], products[index + 1], following[index + 1])
        if earlier and not states:  # no later step tells what the states of the last are
            formulas = _formulas(products[index - 1], following[index - 1])
            own = {key: value for value, key in _formulas(product, following[index]).items()}
            states = [own[formulas[state]] for state in earlier if formulas[state] in own]
        if states:
            try:
                yield cells.step(product, following[index], states, earlier)
            except UnsupportedError as error:
                remark(product, f"it is no recurrent step that a kernel takes: {error}")
        earlier = states if len(set(states)) == len(states) else []


def _following(cells: Cells, products: Sequence[ir.Node]) -> list[dict[ir.Node, None]]:
    """For each product, return the cell's ops that depend on it and on no later one, in order."""
    taken: set[ir.Node] = set()
    found = []
    for product in reversed(products):
        reached = [product]
        for node in reached:
            for user in (user for value in node.outputs for user in users(value)):
                if user not in taken and cells.can_hold(user):
                    taken.add(user)
                    reached.append(user)
        found.append(dict.fromkeys(sorted(reached[1:], key=cells.position.__getitem__)))
    return found[::-1]


def _carried(
    nodes: Mapping[ir.Node, None], next_product: ir.Node, next_nodes: Mapping[ir.Node, None]
) -> list[ir.Value]:
    """Return what the next step reads of this one, or nothing if it multiplies something else."""
    multiplied = operand(next_product, 0)
    if multiplied.producer() not in nodes:
        return []
    states = [multiplied]
    for value in (value for node in nodes for value in node.outputs):
        if any(user in next_nodes for user in users(value)):
            states.append(_before_scaling(value, nodes, next_nodes))
    return list(dict.fromkeys(states))


def _before_scaling(
    value: ir.Value, nodes: Mapping[ir.Node, None], next_nodes: Mapping[ir.Node, None]
) -> ir.Value:
    """An op on a state and constants, like a peephole, belongs to the step that reads it."""
    node = value.producer()
    if node is None or not is_read_only_by(node, next_nodes):
        return value
    sources = [source for source in operands(node) if constant_tensor(source) is None]
    return sources[0] if len(sources) == 1 and sources[0].producer() in nodes else value


def _formulas(product: ir.Node, nodes: Mapping[ir.Node, None]) -> dict[ir.Value, int]:
    """Hash how each value follows from the product. That finds a candidate, and proves nothing."""
    keys = {product.outputs[0]: 0}
    for node in nodes:
        sources = tuple(keys.get(value) for value in operands(node))
        for index, value in enumerate(node.outputs):
            keys[value] = hash((node.op_type, index, sources))
    return keys


def _roles(cells: Cells, before: Step, step: Step) -> list[Role] | None:
    """Say what the step reads, if it continues the one before it and computes the same."""
    if operand(step.product, 0) is not before.states[0] or not step.computes_as(before):
        return None
    facts = cells.facts
    roles: list[Role] = []
    for earlier, value in zip(before.reads, step.reads, strict=True):
        # Only the rows of a state may broadcast, so that one step's ops serve for all.
        if value in before.states and (facts[earlier].shape or ())[1:] == (cells.hidden,):
            roles.append(before.states.index(value))
        elif value is earlier:
            roles.append("fixed")
        elif facts[value].shape == facts[earlier].shape:
            roles.append("sequence")
        else:
            return None
    return roles
