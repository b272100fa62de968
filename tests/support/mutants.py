"""Random graphs with one op, attribute or constant changed, and a search for inputs that show it.

The search shares nothing with graphpass's check: it has its own inputs and its own comparison.
"""

import copy

import numpy as np
from onnx import helper, numpy_helper
from random_graphs import RandomGraph

from graphpass.errors import LoadError, RunError
from graphpass.runtime.sessions import Session
from graphpass.runtime.setup import SessionSetup

SEARCH_RUNS = 60
KIN = [
    group.split()
    for group in (
        "Neg Relu Abs Identity LeakyRelu Tanh Sigmoid Erf Softplus Sin Elu HardSwish Softsign",
        "Sign Floor Ceil Round",
        "Sqrt Log Exp",
        "Add Sub Mul Div Max Min",
        "Less LessOrEqual Equal Greater GreaterOrEqual",
        "ReduceSum ReduceMean ReduceMax ReduceMin",
        "Softmax LogSoftmax Hardmax",
        "Conv ConvTranspose",
    )
]


class Graph(RandomGraph):
    """It adds what hides a change from ordinary inputs: thresholds, masks and mixed scales."""

    def grow(self, steps):
        moves = (self.clip, self.gate, self.domain, self.masked, self.mixed, self.modulo)
        for _ in range(steps):
            super().grow(1)
            if not self.depth and self.random.random() < 0.3:
                x = self.pool[-1]
                if (result := self.pick(moves)(x)) is not None:
                    self.pool.append(result)

    def threshold(self):
        return self.constant(self.pick((0.5, 2, 6, -4, 20, 100, -273.15)))

    def clip(self, x):
        low, high = sorted(self.random.sample((-100, -6, -1, 0, 0.25, 6, 20, 255), 2))
        return self.op("Clip", x, self.constant(low), self.constant(high))

    def gate(self, x):
        test = self.op(self.pick(("Greater", "Less")), x, self.threshold())
        return self.op("Where", test, x, self.constant(0), shape=x.shape)

    def domain(self, x):
        shifted = self.op("Sub", x, self.threshold())
        return self.op(self.pick(("Sqrt", "Log", "Relu")), shifted, exact=False)

    def columns(self, x, *choices):
        if not x.shape or not isinstance(x.shape[-1], int):
            return None
        return [choices[0]] + [self.pick(choices) for _ in range(x.shape[-1] - 1)]

    def masked(self, x):
        legal = self.columns(x, True, False, False)
        low = self.constant(-1e9)
        return legal and self.op(
            "Where", self.constant(legal, bool), x, low, shape=x.shape, bound=1e9
        )

    def mixed(self, x):
        scales = self.columns(x, 0.01, 640, 640)
        return scales and self.op("Mul", x, self.constant(scales), bound=1e9)

    def modulo(self, x):
        if not x.exact:
            return None
        bounded = self.op("Clip", x, self.constant(-1e6), self.constant(1e6))
        whole = self.op("Cast", bounded, to=7)
        return self.op("Cast", self.op("Mod", whole, self.constant(3, np.int64), fmod=0), to=1)


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def mutate(model, random):
    """A changed copy, and a description of the change. None if the attempt found no site."""
    model = copy.deepcopy(model)
    change = random.choice((change_op, change_attribute, change_constant))
    description = change(model.graph, random)
    return description and (model, description)


def change_op(graph, random):
    sites = [(n, kin) for n in all_nodes(graph) for kin in KIN if n.op_type in kin]
    if not sites:
        return None
    node, kin = random.choice(sites)
    old, node.op_type = node.op_type, random.choice([op for op in kin if op != node.op_type])
    return f"{node.output[0]}: {node.op_type} for {old}"


def change_attribute(graph, random):
    sites = [(n, a) for n in all_nodes(graph) for a in n.attribute if not a.HasField("g")]
    if not sites:
        return None
    node, attribute = random.choice(sites)
    old = helper.get_attribute_value(attribute)
    if isinstance(old, list):
        new = random.sample(old, len(old))
    elif isinstance(old, float):
        new = random.choice((old * 1.05, old + 1))
    else:
        new = 1 - old if old in (0, 1) else old + random.choice((-1, 1))
    attribute.CopyFrom(helper.make_attribute(attribute.name, new))
    return f"{node.output[0]}: {attribute.name} {new} for {old}"


def change_constant(graph, random):
    sites = [tensor for tensor in graph.initializer if 0 not in tensor.dims]
    if not sites:
        return None
    tensor = random.choice(sites)
    data = numpy_helper.to_array(tensor).copy()
    old = data.flat[index := random.randrange(data.size)].item()
    if data.dtype.kind == "f":
        data.flat[index] = random.choice((old * 1.02, -old, old + 1, 0))
    else:
        data.flat[index] = (not old) if data.dtype == bool else old + random.choice((-1, 1))
    tensor.CopyFrom(numpy_helper.from_array(data, tensor.name))
    return f"{tensor.name}[{index}]: {data.flat[index]} for {old}"


def differing_input(graph, mutant, seed):
    """Inputs on which both models run and clearly differ, or None."""
    # Some mutants crash onnxruntime, so it runs in a worker.
    ours, theirs = (
        Session(SessionSetup(m.SerializeToString(), threads=1)) for m in (graph.model, mutant)
    )
    with ours, theirs:
        for feed in feeds(graph, np.random.default_rng(seed)):
            try:
                if any(map(differs, ours.run(feed).values(), theirs.run(feed).values())):
                    return feed
            except RunError as error:
                if isinstance(error, LoadError) or "crashed" in str(error):
                    break
    return None


def feeds(graph, numbers):
    for _ in range(SEARCH_RUNS):
        sizes = {name: int(numbers.integers(1, 25)) for name in "ab"}
        scale, centre = 10 ** numbers.uniform(-2, 3), numbers.choice([0, 0, 0, 1, -1])
        is_whole = numbers.random() < 0.25
        feed = {}
        for value in graph.inputs:
            data = numbers.normal(centre, 1, [sizes.get(d, d) for d in value.shape]) * scale
            feed[value.name] = np.array(np.rint(data) if is_whole else data, np.float32)
        yield feed


def differs(want, got):
    """By a thousandth of an element's own size, and by more than 1e-4."""
    return want.shape != got.shape or not np.allclose(got, want, 1e-3, 1e-4, equal_nan=True)
