"""Counts the planted faults that the check finds: python benchmarks/faults.py MODEL..."""

from __future__ import annotations

import argparse
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

import graphpass


@dataclass
class Site:
    """A node in two copies of a model. A fault changes the second."""

    good: onnx.ModelProto
    bad: onnx.ModelProto
    index: int

    @property
    def node(self) -> NodeProto:
        return self.bad.graph.node[self.index]

    def scale_weight(
        self, position: int, factor: Callable[[np.ndarray], np.ndarray | float]
    ) -> None:
        data = numpy_helper.to_array(weights(self.bad)[self.node.input[position]])
        self.node.input[position] = "faulty"
        changed = np.asarray(data * factor(data), data.dtype)
        self.bad.graph.initializer.append(numpy_helper.from_array(changed, "faulty"))

    def append(self, template: str, good: str, bad: str) -> None:
        """Pass the node's result, as `inner`, through some text whose @ differs between the two."""
        for model, filling in ((self.good, good), (self.bad, bad)):
            nodes = onnx.parser.parse_graph(
                f"g () => () {{ {template.replace('@', filling)} }}"
            ).node
            own = model.graph.node[self.index]
            nodes[-1].output[0], own.output[0] = own.output[0], "inner"
            for offset, node in enumerate(nodes, 1):
                model.graph.node.insert(self.index + offset, node)


def weights(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    return {t.name: t for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT}


def weight_position(node: NodeProto, stored: dict[str, onnx.TensorProto]) -> int | None:
    """An int8 model's weights are off where their scale is."""
    if node.op_type in ("MatMul", "Gemm", "Conv", "Mul"):
        return next((i for i, name in enumerate(node.input[:2]) if name in stored), None)
    return None


def bias_position(node: NodeProto, stored: dict[str, onnx.TensorProto]) -> int | None:
    positions = {"Add": (0, 1), "Conv": (2,), "Gemm": (2,)}.get(node.op_type, ())
    names = (name if i in positions else "" for i, name in enumerate(node.input))
    return next((i for i, name in enumerate(names) if name in stored and stored[name].dims), None)


def softmax(node: NodeProto, stored: dict[str, onnx.TensorProto]) -> int | None:
    return 0 if node.op_type == "Softmax" else None


def centring(node: NodeProto, stored: dict[str, onnx.TensorProto]) -> int | None:
    is_of_values = node.op_type == "Sub" and "mean" in node.input[1].lower()
    return 0 if is_of_values else None


def swap_operands(site: Site, position: int) -> None:
    site.node.input[:] = list(site.node.input)[::-1]


def change_axis(site: Site, position: int) -> None:
    del site.node.attribute[:]
    site.node.attribute.append(helper.make_attribute("axis", -2))


def largest_only(data: np.ndarray) -> np.ndarray:
    factors = np.ones(data.shape)
    factors.flat[np.abs(data).argmax()] = 1.01
    return factors


BY_BATCH = """
    sizes = Shape (inner) first = Constant <value = int64 {0}> () rows = Gather (sizes, first)
    one = Constant <value = int64 {1}> () many = Greater (rows, one)
    same = Constant <value = float {1}> () other = Constant <value = float {@}> ()
    factor = Where (many, other, same) result = Mul (inner, factor)
"""
BY_BRANCH = """
    total = ReduceL1 <keepdims = 0> (inner) wave = Sin (total)
    zero = Constant <value = float {0}> ()
    is_up = Greater (wave, zero)
    result = If <
        then_branch = up () => (a) { k = Constant <value = float {@}> () a = Mul (inner, k) },
        else_branch = down () => (b) { b = Identity (inner) }
    > (is_up)
"""
Finder = Callable[[NodeProto, dict[str, onnx.TensorProto]], int | None]
FAULTS: dict[str, tuple[Finder, Callable[[Site, int], None]]] = {
    "a weight tensor off by 1%": (weight_position, lambda s, i: s.scale_weight(i, lambda _: 1.01)),
    "one element of it off by 1%": (weight_position, lambda s, i: s.scale_weight(i, largest_only)),
    "swapped operands": (centring, swap_operands),
    "a dropped bias": (bias_position, lambda s, i: s.scale_weight(i, lambda _: 0)),
    "a wrong axis": (softmax, change_axis),
    "1% only at batch > 1": (bias_position, lambda s, i: s.append(BY_BATCH, "1", "1.01")),
    "1% only in one If branch": (bias_position, lambda s, i: s.append(BY_BRANCH, "1", "1.01")),
}


def trials(model: onnx.ModelProto, fault: str, count: int) -> Iterator[tuple[bool, bool]]:
    """For each of some random sites: whether the fault was caught, and whether it was located."""
    find, plant = FAULTS[fault]
    stored = weights(model)
    sites = [
        (i, p) for i, node in enumerate(model.graph.node) if (p := find(node, stored)) is not None
    ]
    for index, position in random.Random(fault).sample(sites, min(count, len(sites))):
        data = model.SerializeToString()
        site = Site(onnx.load_from_string(data), onnx.load_from_string(data), index)
        faulty = {site.node.output[0], "factor", "a"}  # The last two are in what was appended.
        plant(site, position)
        failure = graphpass.check(site.good, site.bad).failure
        start = None if failure is None else failure.divergence
        yield failure is not None, start is not None and start.value in faulty


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--sites", type=int, default=3, help="for each kind of fault")
    arguments = parser.parse_args()
    print(f"| Caught, located, planted | {' | '.join(p.parent.name for p in arguments.models)} |")
    print("| --- " * (1 + len(arguments.models)) + "|")
    models = [onnx.load(path) for path in arguments.models]
    for fault in FAULTS:
        outcomes = (list(trials(model, fault, arguments.sites)) for model in models)
        cells = (f"{sum(c for c, _ in o)}, {sum(f for _, f in o)}, {len(o)}" for o in outcomes)
        print(f"| {fault} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
