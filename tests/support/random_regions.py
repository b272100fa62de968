"""Random networks of the ops that regions take, for images whose sides are multiples of four."""

import math
from typing import NamedTuple

import numpy as np
from helpers import parse

CHANNELS = (8, 9, 16, 24, 32, 37, 64, 128)


class Image(NamedTuple):
    name: str
    channels: int
    level: int
    """How often its sides have been halved."""


class Network:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.lines, self.stored = [], {}
        self.images = [Image("x", self.pick([1, 3, 16, 21]), 0)]

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def constant(self, array):
        self.stored[name := f"k{len(self.stored)}"] = array
        return name

    def weights(self, *shape, terms=1):
        return self.constant(
            self.random.standard_normal(shape, np.float32) / np.float32(terms**0.5)
        )

    def op(self, call, source, **changes):
        self.lines.append(f"v{len(self.lines)} = {call}")
        return source._replace(name=f"v{len(self.lines) - 1}", **changes)

    def beside(self, x, same_channels):
        alike = [i for i in self.images if i.level == x.level]
        return self.pick([i for i in alike if i.channels == x.channels or not same_channels])

    def conv(self, x):
        taps, filters = self.pick([1, 1, 3, 3, 5]), self.pick(CHANNELS)
        halves, groups = int(x.level < 2 and self.random.random() < 0.2), 1
        if self.random.random() < 0.3 and x.channels > 1:
            groups = filters = x.channels
        shape = (filters, x.channels // groups, taps, taps)
        operands = f"{x.name}, {self.weights(*shape, terms=math.prod(shape[1:]))}"
        settings = f"group = {groups}, pads = {[taps // 2] * 4}, strides = {[1 + halves] * 2}"
        call = f"Conv <{settings}> ({operands}, {self.weights(filters)})"
        return self.op(call, x, channels=filters, level=x.level + halves)

    def activation(self, x):
        return self.op(f"{self.pick(['Relu', 'Tanh', 'HardSwish', 'LeakyRelu'])} ({x.name})", x)

    def residual(self, x):
        return self.op(f"Add ({x.name}, {self.beside(x, same_channels=True).name})", x)

    def gate(self, x):
        mean = self.op(f"GlobalAveragePool ({x.name})", x)
        weights = self.weights(x.channels, x.channels, 1, 1, terms=x.channels)
        share = self.op(f"Sigmoid ({self.op(f'Conv ({mean.name}, {weights})', x).name})", x)
        return self.op(f"Mul ({share.name}, {x.name})", x)

    def concat(self, x):
        parts = [x, *(self.beside(x, same_channels=False) for _ in range(self.pick([1, 2])))]
        parts = parts[:: self.pick([1, -1])]
        names, total = ", ".join(p.name for p in parts), sum(p.channels for p in parts)
        return self.op(f"Concat <axis = 1> ({names})", x, channels=total) if total < 300 else x

    def slice(self, x):
        start = self.pick([0, x.channels // 2])
        end = self.pick([x.channels, max(start + 1, x.channels // 2)])
        bounds = ", ".join(self.constant(np.int64([bound])) for bound in (start, end, 1))
        return self.op(f"Slice ({x.name}, {bounds})", x, channels=end - start)

    def pool(self, x):
        halves = int(x.level < 2)
        settings = f"kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = {[1 + halves] * 2}"
        call = f"{self.pick(['MaxPool', 'AveragePool'])} <{settings}> ({x.name})"
        return self.op(call, x, level=x.level + halves)

    def enlarge(self, x):
        if not x.level:
            return x
        if mode := self.pick(["nearest", "linear", None]):
            scales = self.constant(np.float32([1, 1, 2, 2]))
            return self.op(
                f'Resize <mode = "{mode}"> ({x.name}, "", {scales})', x, level=x.level - 1
            )
        weights = self.weights(x.channels, 16, 4, 4, terms=4 * x.channels)
        call = f"ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1]> ({x.name}, {weights})"
        return self.op(call, x, channels=16, level=x.level - 1)

    def foreign(self, x):
        """No region takes this op."""
        return self.op(f"Softmax <axis = 2> ({x.name})", x)


def random_network(seed):
    """Return a model with the input `x`, and the channels of that."""
    net = Network(seed)
    steps = [net.conv] * 6 + [net.activation] * 3 + [net.residual, net.concat] * 2
    steps += [net.gate, net.slice, net.pool, net.enlarge, net.enlarge, net.foreign]
    first = net.images[0]
    stem = f"Conv (x, {net.weights(32, first.channels, 1, 1, terms=first.channels)})"
    net.images.append(net.op(stem, first, channels=32))
    for _ in range(24):
        source = net.images[-1] if net.random.random() < 0.8 else net.pick(net.images[1:])
        net.images.append(net.pick(steps)(source))
    results = {net.images[-1].name, net.pick(net.images[1:]).name, net.pick(net.images[1:]).name}
    signature = f"(float[n,{first.channels},h,w] x) => ({', '.join(sorted(results))})"
    return parse(f"g {signature} {{ {' '.join(net.lines)} }}", **net.stored), first.channels
