"""Random ONNX graphs, rich in what the passes look for.

Inputs are small whole numbers, so most values are exact in any order of summation. Only those reach
ops that jump, such as a comparison.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnxruntime
from helpers import open_session, parse

SIZES = (1, 2, 3, 4, 16, 18, "a", "b")
MAX_BOUND = 2000
# Before 1.32, onnxruntime ignores a negative axis when it reduces an empty tensor.
COUNTS_AXES_FROM_THE_END = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 32)


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple
    bound: float = 3
    """On its size, and on how much it can have amplified a rounding error."""
    exact: bool = True

    def __str__(self):
        return self.name


class RandomGraph:
    def __init__(self, random):
        self.random, self.pick = random, random.choice
        self.opset = self.pick((18, 20, 23))
        self.lines, self.inputs, self.weights, self.count = [], [], {}, 0
        self.depth = 0
        self.pool = [self.input(self.shape(self.pick((2, 3, 1, 4))))]
        self.grow(random.randint(2, 9))
        computed = self.pool[1:] or [self.op("Neg", self.pool[0])]
        extra = [self.pick(computed) for _ in range(random.randint(0, 2))]
        self.outputs = list(dict.fromkeys([*computed[-2:], *extra]))
        inputs = ", ".join(map(self.declared, self.inputs))
        body = "\n".join(self.lines)
        self.text = f"g ({inputs}) => ({', '.join(map(str, self.outputs))}) {{\n{body}\n}}"
        self.model = parse(self.text.replace("float[] ", "float "), self.opset, **self.weights)

    def declared(self, value):
        """onnxruntime plans its buffers by dim names, so dims that may differ do not share one."""
        dims = (str(d) if isinstance(d, int) else f"{d}_{value}" for d in value.shape)
        return f"float[{','.join(dims)}] {value}"

    def feeds(self):
        """Ordinary sizes, then 0 and 1, inputs that are broadcast, and NaN and Inf."""
        numbers = np.random.default_rng(self.random.randint(0, 99))
        for turn, (a, b) in enumerate([(3, 17), (1, 2), (0, 3), (2, 0), (4, 4), (2, 5), (2, 5)]):
            feed = {}
            for value in self.inputs:
                sizes = (
                    {"a": a, "b": b} if turn != 4 or numbers.random() < 0.6 else {"a": 1, "b": 1}
                )
                data = numbers.integers(-3, 4, [sizes.get(d, d) for d in value.shape])
                feed[value.name] = data = np.array(data, np.float32)
                if turn >= 5 and data.size:
                    special = np.nan if turn == 5 else numbers.choice([np.inf, -np.inf])
                    data.flat[numbers.integers(data.size)] = special
            yield feed

    def fresh(self):
        self.count += 1
        return f"v{self.count}"

    def shape(self, rank):
        return tuple(self.pick(SIZES) for _ in range(rank))

    def input(self, shape):
        self.inputs.append(Value(self.fresh(), tuple(shape)))
        return self.inputs[-1]

    def constant(self, data, dtype=np.float32):
        self.weights[name := self.fresh()] = array = np.array(data, dtype)
        return Value(name, array.shape, 2)

    def ints(self, *numbers):
        return self.constant(numbers, np.int64)

    def weight(self, *shape):
        return self.constant(np.random.default_rng(self.count).choice([-2, -1, 1, 2], shape))

    def operand(self, shape):
        """A value that is there already, a weight or a new input."""
        known = [v for v in self.pool if v.shape == tuple(shape) and v.bound < 50]
        kind = self.pick(("weight", "known", "input"))
        if kind == "known" and known:
            return self.pick(known)
        is_static = all(isinstance(d, int) for d in shape)
        return self.weight(*shape) if kind != "input" and is_static else self.input(shape)

    def partner(self, shape):
        """Something that broadcasts to the shape."""
        tail = shape[self.pick((0, 0, *range(len(shape) + 1))) :]
        return self.operand([1 if self.random.random() > 0.8 else d for d in tail])

    def op(self, op, *operands, shape=None, bound=None, exact=True, **attributes):
        listed = ", ".join(f"{key} = {value}" for key, value in attributes.items())
        name, arguments = self.fresh(), ", ".join(map(str, operands))
        self.lines.append(f"{name} = {op} {f'<{listed}>' * bool(listed)} ({arguments})")
        bound = bound or max(v.bound for v in operands)
        exact = exact and bound < 2**20 and all(v.exact for v in operands)
        return Value(name, operands[0].shape if shape is None else tuple(shape), bound, exact)

    def binary(self, op, x, y):
        bound = x.bound * y.bound if op == "Mul" else x.bound + y.bound
        pair = (x, y) if op == "Sub" or self.pick((True, False)) else (y, x)
        return self.op(op, *pair, shape=x.shape, bound=bound)

    def grow(self, steps):
        moves = [getattr(self, name) for name in MOVES]
        for _ in range(steps):
            small = [v for v in self.pool if v.bound < MAX_BOUND and self.size(v.shape) < 3000]
            x = self.pick([*small[-1:] * len(small), *small] or self.pool[:1])
            result = self.pick(moves)(x)
            if result is not None and result not in self.pool:
                self.pool.append(result)

    def size(self, shape):
        return math.prod(d if isinstance(d, int) else 8 for d in shape)

    def axis(self, x):
        return self.random.randrange(len(x.shape))

    def unary(self, x):
        if self.pick((True, False)):
            return self.op(
                self.pick(("Neg", "Relu", "Abs", "Identity", "LeakyRelu")), x, exact=False
            )
        return self.op(
            self.pick(("Tanh", "Sigmoid", "Erf", "Softplus", "Sin", "Elu")), x, exact=False
        )

    def exact_unary(self, x):
        return self.op(self.pick(("Neg", "Relu", "Abs", *["Sign", "Floor"] * x.exact)), x)

    def arithmetic(self, x):
        return self.binary(self.pick(("Add", "Mul", "Sub", "Max", "Sum")), x, self.partner(x.shape))

    def scalar(self, x):
        number = self.constant(np.full((1,) * self.pick((0, 0, 1, 3)), self.pick((1, 0, 2, -1))))
        wider = replace(x, shape=(1,) * (len(number.shape) - len(x.shape)) + x.shape)
        return self.binary(self.pick(("Mul", "Add", "Sub")), wider, number)

    def choose(self, x):
        other = self.partner(x.shape)
        if x.exact and other.exact:
            test = self.op(self.pick(("Less", "Equal", "GreaterOrEqual")), x, other)
            test = self.op("Not", test) if self.pick((False, True)) else test
            return self.op("Where", test, x, self.partner(x.shape), bound=x.bound + 50)
        return None

    def casts(self, x):
        if not x.exact:
            return None
        first, second = self.pick(((11, 1), (6, 7), (10, 11), (9, 6), (9, 1), (7, 9)))
        if first in (6, 7):  # what NaN becomes as an integer is not defined
            x = self.op(
                "Where", self.op("Less", self.op("Abs", x), self.constant(1e6)), x, self.constant(1)
            )
        middle = self.op("Cast", self.op("Cast", x, to=first), to=second)
        if second in (6, 7, 11):
            middle = self.op("Add", middle, middle, bound=2 * x.bound)
        return self.op("Cast", middle, to=1)

    def split(self, x):
        axes = [i for i, d in enumerate(x.shape) if isinstance(d, int) and d % 2 == 0]
        if not axes:
            return None
        axis, names = self.pick(axes), (self.fresh(), self.fresh())
        half = x.shape[axis] // 2
        form = self.pick((f", num_outputs = 2> ({x})", f"> ({x}, {self.ints(half, half)})"))
        self.lines.append(f"{', '.join(names)} = Split <axis = {axis}{form}")
        shape = (*x.shape[:axis], half, *x.shape[axis + 1 :])
        left, right = (replace(x, name=name, shape=shape) for name in names)
        self.pool += [left, right] * self.pick((0, 0, 1))
        if self.pick((True, True, False)):
            return self.binary("Add", self.unary(left), right)
        return self.op(
            "Concat", *self.pick(((left, right), (right, left))), axis=axis, shape=x.shape
        )

    def concat(self, x):
        axes = [i for i, d in enumerate(x.shape) if isinstance(d, int)]
        if not axes:
            return None
        axis = self.pick(axes)
        shape = [d * 2 if i == axis else d for i, d in enumerate(x.shape)]
        parts = (self.exact_unary(x), self.operand(x.shape))
        return self.op("Concat", *parts, axis=axis - self.pick((0, len(shape))), shape=shape)

    def product(self, x, weights):
        shape = (*x.shape[:-1], weights.shape[-1])
        return self.op("MatMul", x, weights, shape=shape, bound=x.bound * weights.bound * 18)

    def matmuls(self, x):
        if not x.shape:
            return None
        shape = (x.shape[-1], self.pick((16, 18, 3, 1)))
        shared, form = self.operand(shape), self.pick(("left", "right", "sum"))
        total = self.product(x, shared)
        for _ in range(self.pick((0, 1, 3))):
            left = x if form == "left" else self.operand(x.shape)
            other = self.product(left, shared if form == "right" else self.operand(shape))
            total = self.binary("Add" if form == "sum" else "Max", total, other)
        return self.binary("Add", total, self.partner(total.shape))

    def gemm(self, x):
        if len(x.shape) != 2:
            return None
        flip_a, flip_b, columns = self.pick((0, 1)), self.pick((0, 1)), self.pick((16, 3))
        rows, depth = x.shape[::-1] if flip_a else x.shape
        weights = self.operand((columns, depth) if flip_b else (depth, columns))
        bias = [self.partner((rows, columns))] * self.pick((1, 0))
        scales = {"alpha": self.pick((1.0, 2.0)), "beta": self.pick((1.0, -1.0, 0.0))}
        bound = x.bound * weights.bound * 40
        result = self.op(
            "Gemm",
            x,
            weights,
            *bias,
            shape=(rows, columns),
            bound=bound,
            transA=flip_a,
            transB=flip_b,
            **scales,
        )
        return self.per_channel(result)

    def conv(self, x):
        if len(x.shape) not in (3, 4) or not isinstance(channels := x.shape[1], int):
            return None
        axes, group = len(x.shape) - 2, self.pick((1, 1, channels))
        count, window = group * self.pick((1, 9 if group == 1 else 2)), [self.pick((3, 1))] * axes
        pads, op = [window[0] // 2] * 2 * axes, self.pick(("Conv", "Conv", "ConvTranspose"))
        if op == "Conv" and self.pick((False, True)):
            x, pads = self.op("Pad", x, self.ints(*[0, 0, *pads[:axes]] * 2)), [0] * 2 * axes
        sides = (count, channels // group) if op == "Conv" else (channels, count // group)
        operands = [x, self.weight(*sides, *window), *[self.weight(count)] * self.pick((0, 1))]
        shape = (x.shape[0], count, *x.shape[2:])
        return self.per_channel(
            self.op(op, *operands, shape=shape, bound=x.bound * 60, group=group, pads=pads)
        )

    def per_channel(self, x):
        if len(x.shape) < 2 or not isinstance(channels := x.shape[1], int):
            return None
        if self.pick((True, False)):
            vector = self.weight(channels, *[1] * (len(x.shape) - 2))
            return self.binary(self.pick(("Mul", "Add", "Sub")), x, vector)
        vectors = [*(self.weight(channels) for _ in range(3)), self.constant([2] * channels)]
        return self.op("BatchNormalization", x, *vectors, bound=x.bound * 2 + 6, exact=False)

    def reduce(self, x):
        if not x.shape:
            return None
        axis, op = (
            self.pick((len(x.shape) - 1, self.axis(x))),
            self.pick(("ReduceSum", "ReduceMean")),
        )
        shape = [1 if i == axis else d for i, d in enumerate(x.shape)]
        total = self.op(
            op, x, self.ints(axis), shape=shape, bound=x.bound * 18, exact=op == "ReduceSum"
        )
        total = self.exact_unary(total) if self.pick((False, True)) else total
        return self.binary("Sub", x, total) if self.pick((True, False)) else total

    def softmax(self, x):
        return self.op("Softmax", x, axis=self.pick((-1, -1, 0)), exact=False) if x.shape else None

    def norm(self, x):
        if not x.shape or not isinstance(x.shape[-1], int):
            return None
        gain, form = self.weight(x.shape[-1]), self.pick(("whole", "parts", "rms"))
        facts = {"bound": x.bound * 8, "exact": False}
        if form == "whole":
            return self.op(
                "LayerNormalization", x, gain, self.weight(x.shape[-1]), epsilon=0.5, **facts
            )
        last = self.ints(-1 if COUNTS_AXES_FROM_THE_END else len(x.shape) - 1)
        x = self.op("Sub", x, self.op("ReduceMean", x, last)) if form == "parts" else x
        variance = self.op("ReduceMean", self.op("Pow", x, self.constant(2)), last)
        deviation = self.op("Sqrt", self.op("Add", variance, self.constant(0.5)))
        return self.binary("Add", self.op("Mul", self.op("Div", x, deviation), gain, **facts), gain)

    def gelu(self, x):
        curve = self.op(
            "Erf", self.op("Div", x, self.constant(self.pick((2**0.5, 1.4)))), exact=False
        )
        gated = self.op("Mul", x, self.op("Add", curve, self.constant(1)))
        return self.op("Mul", gated, self.constant(0.5), bound=x.bound * 2)

    def attention(self, x):
        if len(x.shape) < 2 or x.bound > 20:
            return None
        order = [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2]
        key = self.op("Transpose", self.operand(x.shape), perm=order)
        shape = (*x.shape[:-1], x.shape[-2])
        scores = self.op("MatMul", self.op("Mul", x, self.constant(0.125)), key, shape=shape)
        weights = self.op("Softmax", self.binary("Add", scores, self.partner(shape)), exact=False)
        return self.op("MatMul", weights, self.operand(x.shape), shape=x.shape, bound=MAX_BOUND / 2)

    def transpose(self, x):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        return (
            self.op("Transpose", x, perm=order, shape=[x.shape[i] for i in order])
            if order
            else None
        )

    def squeezes(self, x):
        ones = [i for i, d in enumerate(x.shape) if d == 1]
        shape = list(x.shape)
        if ones and self.pick((True, False)):
            del shape[axis := self.pick(ones)]
            return self.op(
                "Squeeze", x, self.ints(axis - self.pick((0, len(x.shape)))), shape=shape
            )
        shape.insert(axis := self.random.randint(0, len(shape)), 1)
        return self.op("Unsqueeze", x, self.ints(axis - self.pick((0, len(shape)))), shape=shape)

    def sizes(self, x, shape):
        """The shape as exporters compute it: from a value that has those dims."""
        parts = []
        for size in shape:
            if isinstance(size, int):
                parts.append(self.ints(size))
                continue
            source = self.pick([x, *(v for v in self.pool if size in v.shape)])
            index = self.constant(source.shape.index(size), np.int64)
            parts.append(
                self.op(
                    "Unsqueeze", self.op("Gather", self.op("Shape", source), index), self.ints(0)
                )
            )
        return self.op("Concat", *parts, axis=0)

    def reshape(self, x):
        shape = [*self.pick((x.shape, x.shape[::-1])), *[1] * self.pick((0, 1))]
        if not shape:
            return None
        source = self.op("Reshape", x, self.ints(-1)) if self.pick((False, True)) else x
        return self.op(
            "Reshape", source, self.sizes(x, shape), shape=shape, allowzero=self.pick((0, 1))
        )

    def expand(self, x):
        shape = [self.pick((2, 1)), *(3 if d == 1 else d for d in x.shape)][self.pick((0, 1)) :]
        return self.op("Expand", x, self.sizes(x, shape), shape=shape) if shape else None

    def slices(self, x):
        for _ in range(self.pick((1, 2)) if x.shape else 0):
            axis, shape = self.axis(x), list(x.shape)
            cut = self.pick(((0, 2**62, 1), (1, 9, 1), (-3, 99, 1), (0, -1, 2), (-1, -99, -1)))
            if isinstance(shape[axis], int) and not (size := len(range(shape[axis])[slice(*cut)])):
                continue
            # A dynamic dim that shrinks keeps its name here, so nothing more may be built on it.
            is_last = not isinstance(shape[axis], int) and cut[:2] not in ((0, 2**62), (-1, -99))
            shape[axis] = size if isinstance(shape[axis], int) else shape[axis]
            start, end, step = map(self.ints, cut)
            x = self.op("Slice", x, start, end, self.ints(axis), step, shape=shape)
            x = replace(x, bound=max(x.bound, MAX_BOUND * is_last))
        return x

    def unrolled(self, x):
        if len(x.shape) < 2 or x.shape[0] not in (2, 3, 4):
            return None
        weights, rows = self.operand((x.shape[-1], 16)), []
        for index in range(x.shape[0]):
            row = self.op("Gather", x, self.constant(index, np.int64), shape=x.shape[1:])
            rows.append(
                self.op("Unsqueeze", self.op("Neg", self.product(row, weights)), self.ints(0))
            )
        return self.op("Concat", *rows, axis=0, shape=(*x.shape[:-1], 16))

    def body(self, start, *extra):
        """The lines of a subgraph, and a result of the shape of `start`."""
        outer = self.lines, self.pool
        self.lines, self.pool, self.depth = [], [*self.pool, *extra, start], self.depth + 1
        self.grow(self.pick((1, 2, 3)))
        fitting = [v for v in self.pool if v.shape == start.shape and v.bound < MAX_BOUND]
        result, lines = self.op("Tanh", (fitting or [start])[-1], exact=False), self.lines
        (self.lines, self.pool), self.depth = outer, self.depth - 1
        return " ".join(lines), result

    def branch(self, x):
        if self.depth > 1:
            return None
        test = self.op("Less", self.op("Size", x), self.constant(20, np.int64))
        (first, a), (second, b) = self.body(x), self.body(x)
        branches = {
            "then_branch": f"t () => ({a}) {{ {first} }}",
            "else_branch": f"e () => ({b}) {{ {second} }}",
        }
        return self.op(
            "If", test, shape=x.shape, bound=max(a.bound, b.bound), exact=False, **branches
        )

    def loop(self, x):
        if self.depth or len(x.shape) < 2:
            return None
        i, going, row, projected = (self.fresh() for _ in range(4))
        weights, start = self.operand((x.shape[-1], 16)), self.operand((*x.shape[1:-1], 16))
        state = Value(self.fresh(), start.shape, exact=False)
        mixed = Value(self.fresh(), start.shape, x.bound * 40, exact=False)
        lines, result = self.body(mixed, state)
        lines = (
            f"{projected} = MatMul ({row}, {weights}) {mixed} = Add ({projected}, {state}) {lines}"
        )
        facts = {"shape": start.shape, "bound": result.bound * 50, "exact": False}
        if self.pick((True, False)):
            body = f"s (float[] {state}, float[] {row}) => ({result}) {{ {lines} }}"
            return self.op(
                "Scan", start, x, body=body.replace("float[] ", ""), num_scan_inputs=1, **facts
            )
        trips = self.op("Gather", self.op("Shape", x), self.constant(0, np.int64))
        lines = f"{row} = Gather ({x}, {i}) on{i} = Identity ({going}) {lines}"
        body = f"l (int64 {i}, bool {going}, {state}) => (bool on{i}, {result}) {{ {lines} }}"
        return self.op("Loop", trips, self.constant(True, bool), start, body=body, **facts)


MOVES = """
    arithmetic arithmetic arithmetic unary exact_unary scalar choose casts split split concat
    matmuls gemm conv conv per_channel reduce softmax norm gelu attention transpose transpose
    squeezes squeezes reshape expand slices unrolled branch loop
""".split()


def accepted(graph):
    """The feeds on which the original runs, with its results."""
    try:
        session = open_session(graph.model)
    except Exception:
        return
    for feed in graph.feeds():
        try:
            yield feed, session.run(None, feed)
        except Exception:
            continue


def assert_agrees(graph, session, runs):
    for feed, expected in runs:
        for value, got, want in zip(graph.outputs, session.run(None, feed), expected, strict=True):
            if not value.exact and any(np.isinf(data).any() for data in feed.values()):
                continue  # rounding decides whether Inf meets a zero
            slack = 0 if value.exact else 2e-6 * value.bound
            shapes = {name: data.shape for name, data in feed.items()}
            np.testing.assert_allclose(
                got, want, 1e-5, slack, err_msg=f"{value} {shapes}", strict=True
            )
