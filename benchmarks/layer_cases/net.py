"""A builder of small networks, which follows their shapes and estimates their time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

Array: TypeAlias = np.typing.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

_OPSET = 17
# These are rough, and fixed, so that a seed gives the same cases on every machine.
_SECONDS_PER_PRODUCT = 1 / 30e9
_SECONDS_PER_ELEMENT = 1e-9
_UNBLOCKED_PRODUCT_COST = 5
"""The products of a grouped or transposed convolution take this many times as long."""


@dataclass(frozen=True)
class Value:
    name: str
    shape: Shape


@dataclass(frozen=True)
class _Normal:
    """It stands for an array, which is drawn only once the network is wanted."""

    shape: Shape
    deviation: float = 1
    mean: float = 0
    through: DTypeLike = np.float32
    """Its numbers are rounded to this type."""

    def draw(self, random: np.random.Generator) -> Array:
        array = random.standard_normal(self.shape, np.float32)
        array = array * np.float32(self.deviation) + np.float32(self.mean)
        return array.astype(self.through).astype(np.float32)


@dataclass(frozen=True)
class _Bytes:
    shape: Shape
    dtype: str
    bits: int

    def draw(self, random: np.random.Generator) -> Array:
        least = np.iinfo(self.dtype).min >> (8 - self.bits)
        return random.integers(least, least + 2**self.bits, self.shape).astype(self.dtype)


class Net:
    """Ops are spelled as PyTorch's exporter spells them, with batch norms folded away."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._weights: dict[str, _Normal | _Bytes] = {}
        self._inputs: dict[str, _Normal] = {}
        self._declared: list[onnx.ValueInfoProto] = []
        self._outputs: list[Value] = []

    def model(self) -> onnx.ModelProto:
        random = np.random.default_rng(0)
        weights = [numpy_helper.from_array(w.draw(random), n) for n, w in self._weights.items()]
        outputs = [_declare(value.name, [None] * len(value.shape)) for value in self._outputs]
        initializers = [*self._constants, *weights]
        graph = helper.make_graph(self._nodes, "net", self._declared, outputs, initializers)
        domains = sorted({node.domain for node in self._nodes})
        opsets = [helper.make_opsetid(domain, 1) for domain in domains if domain]
        opsets.append(helper.make_opsetid("", _OPSET))
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def feed(self) -> dict[str, Array]:
        random = np.random.default_rng(1)
        return {name: normal.draw(random) for name, normal in self._inputs.items()}

    @property
    def output_shapes(self) -> list[Shape]:
        return [value.shape for value in self._outputs]

    def input(self, shape: Shape, dims: Sequence[str | None] = ()) -> Value:
        """`dims` names the dynamic ones among the leading dims."""
        name = f"x{len(self._inputs)}"
        self._inputs[name] = _Normal(shape)
        names = [*dims, *[None] * (len(shape) - len(dims))]
        self._declared.append(_declare(name, [n or s for n, s in zip(names, shape, strict=True)]))
        return self._value(name, shape)

    def output(self, *values: Value) -> None:
        self._outputs += values

    def weight(
        self, *shape: int, deviation: float = 0.1, mean: float = 0, through: DTypeLike = np.float32
    ) -> Value:
        return self._weight(_Normal(shape, deviation, mean, through))

    def bytes(self, *shape: int, dtype: str = "uint8", bits: int = 8) -> Value:
        return self._weight(_Bytes(shape, dtype, bits))

    def gain(self, *shape: int) -> Value:
        return self.weight(*shape, mean=1)

    def floats(self, value: float | Sequence[float]) -> Value:
        return self.constant(np.array(value, np.float32))

    def integers(self, value: int | Sequence[int]) -> Value:
        return self.constant(np.array(value, np.int64))

    def op(self, op: str, *inputs: Value, shape: Shape | None = None, **attributes: Any) -> Value:
        """By default the result has the broadcast shape of the inputs."""
        if shape is None:
            shape = np.broadcast_shapes(*(value.shape for value in inputs))
        return self.results(op, *inputs, shapes=[shape], **attributes)[0]

    def results(
        self, op: str, *inputs: Value, shapes: Sequence[Shape], **attributes: Any
    ) -> list[Value]:
        names = [f"v{len(self._nodes)}_{index}" for index in range(len(shapes))]
        (domain, _, op_type), operands = op.rpartition("."), [value.name for value in inputs]
        self._nodes.append(helper.make_node(op_type, operands, names, domain=domain, **attributes))
        return list(map(self._value, names, shapes))

    def product(self, op: str, x: Value, *others: Value, width: int, **attributes: Any) -> Value:
        """The op multiplies each row of `x` by a matrix of this width."""
        self.multiply(math.prod(x.shape) * width)
        return self.op(op, x, *others, shape=(*x.shape[:-1], width), **attributes)

    def activate(self, x: Value, activation: str) -> Value:
        match activation:
            case "linear":
                return x
            case "relu" | "sigmoid" | "tanh" | "elu":
                return self.op(activation.capitalize(), x)
            case "relu6":
                return self.op("Clip", x, self.floats(0), self.floats(6))
            case "leaky":
                return self.op("LeakyRelu", x, alpha=0.1)
            case "prelu":
                return self.op("PRelu", x, self.weight(x.shape[1], *[1] * (len(x.shape) - 2)))
            case "hardswish":
                return self.op("HardSwish", x)
            case "hardsigmoid":
                return self.op("HardSigmoid", x, alpha=1 / 6)
            case "silu":
                return self.op("Mul", x, self.op("Sigmoid", x))
            case "mish":
                return self.op("Mul", x, self.op("Tanh", self.op("Softplus", x)))
            case "gelu":
                erf = self.op("Erf", self.op("Div", x, self.floats(math.sqrt(2))))
                doubled = self.op("Mul", x, self.op("Add", erf, self.floats(1)))
                return self.op("Mul", doubled, self.floats(0.5))
        raise ValueError(f"there is no activation {activation!r}")

    def conv(
        self,
        x: Value,
        filters: int,
        window: int | Shape = 1,
        activation: str = "linear",
        *,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        padding: str = "same",
    ) -> Value:
        """`padding` is "same", "valid" or "causal"."""
        batch, channels, *sizes = x.shape
        taps = (window,) * len(sizes) if isinstance(window, int) else window
        halos = [(tap - 1) * dilation for tap in taps]
        before = [{"same": h // 2, "valid": 0, "causal": h}[padding] for h in halos]
        after = before if padding == "same" else [0] * len(sizes)
        spans = zip(sizes, before, after, halos, strict=True)
        shape = (batch, filters, *((n + b + a - halo - 1) // stride + 1 for n, b, a, halo in spans))
        depth = channels // groups * math.prod(taps)
        self.multiply(math.prod(shape) * depth * (_UNBLOCKED_PRODUCT_COST if groups > 1 else 1))
        y = self.op(
            "Conv",
            x,
            self.weight(filters, channels // groups, *taps, deviation=depth**-0.5),
            self.weight(filters),
            shape=shape,
            kernel_shape=taps,
            strides=[stride] * len(sizes),
            dilations=[dilation] * len(sizes),
            pads=[*before, *after],
            group=groups,
        )
        return self.activate(y, activation)

    def conv_transpose(
        self, x: Value, filters: int, window: int, stride: int, activation: str = "linear"
    ) -> Value:
        """It enlarges a map by its stride. With a stride of 1, it does not crop."""
        batch, channels, *sizes = x.shape
        crop = (window - stride + 1) // 2 if stride > 1 else 0
        extra = (window - stride) % 2 if stride > 1 else 0
        shape = (batch, filters, *((n - 1) * stride + window - 2 * crop + extra for n in sizes))
        taps = [window] * len(sizes)
        self.multiply(math.prod([*x.shape, filters, *taps]) * _UNBLOCKED_PRODUCT_COST)
        depth = channels * (window / stride) ** len(sizes)
        y = self.op(
            "ConvTranspose",
            x,
            self.weight(channels, filters, *taps, deviation=depth**-0.5),
            self.weight(filters),
            shape=shape,
            kernel_shape=taps,
            strides=[stride] * len(sizes),
            pads=[crop] * 2 * len(sizes),
            output_padding=[extra] * len(sizes),
        )
        return self.activate(y, activation)

    def matmul(self, left: Value, right: Value) -> Value:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        shape = (*batch, left.shape[-2], right.shape[-1])
        self.multiply(math.prod(shape) * left.shape[-1])
        return self.op("MatMul", left, right, shape=shape)

    def linear(self, x: Value, width: int, activation: str = "linear", bias: bool = True) -> Value:
        depth = x.shape[-1]
        if bias and len(x.shape) == 2:
            self.multiply(x.shape[0] * depth * width)
            weights = self.weight(width, depth, deviation=depth**-0.5), self.weight(width)
            y = self.op("Gemm", x, *weights, shape=(x.shape[0], width), transB=1)
        else:
            y = self.matmul(x, self.weight(depth, width, deviation=depth**-0.5))
            if bias:
                y = self.op("Add", self.weight(width), y)
        return self.activate(y, activation)

    def pool(self, op: str, x: Value, window: int, stride: int) -> Value:
        batch, channels, *sizes = x.shape
        pad = (window - 1) // 2
        shape = (batch, channels, *((n + 2 * pad - window) // stride + 1 for n in sizes))
        self.multiply(math.prod(shape) * window ** len(sizes) * _UNBLOCKED_PRODUCT_COST)
        return self.op(
            op,
            x,
            shape=shape,
            kernel_shape=[window] * len(sizes),
            strides=[stride] * len(sizes),
            pads=[pad] * 2 * len(sizes),
        )

    def global_pool(self, x: Value, op: str = "GlobalAveragePool") -> Value:
        return self.op(op, x, shape=(*x.shape[:2], *[1] * (len(x.shape) - 2)))

    def upsample(self, x: Value, mode: str = "nearest") -> Value:
        batch, channels, height, width = x.shape
        how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self.op(
            "Resize",
            x,
            Value("", ()),
            self.floats([1, 1, 2, 2]),
            shape=(batch, channels, 2 * height, 2 * width),
            mode=mode,
            **(how if mode == "nearest" else {}),
        )

    def batch_norm(self, x: Value) -> Value:
        n = x.shape[1]
        statistics = self.gain(n), self.weight(n), self.weight(n), self.gain(n)
        return self.op("BatchNormalization", x, *statistics, shape=x.shape)

    def layer_norm(self, x: Value) -> Value:
        return self.op("LayerNormalization", x, self.gain(x.shape[-1]), self.weight(x.shape[-1]))

    def row_mean(self, x: Value) -> Value:
        return self.op("ReduceMean", x, shape=(*x.shape[:-1], 1), axes=[-1])

    def concat(self, parts: Sequence[Value], axis: int = 1) -> Value:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.op("Concat", *parts, shape=tuple(shape), axis=axis)

    def split(self, x: Value, count: int, axis: int = 1) -> list[Value]:
        shape = list(x.shape)
        shape[axis] //= count
        sizes = self.integers([shape[axis]] * count)
        return self.results("Split", x, sizes, shapes=[tuple(shape)] * count, axis=axis)

    def reshape(self, x: Value, *target: int) -> Value:
        """As in ONNX, 0 keeps a dim and -1 takes what is left, so those can be dynamic."""
        shape = [size or x.shape[axis] for axis, size in enumerate(target)]
        if -1 in shape:
            shape[shape.index(-1)] = math.prod(x.shape) // -math.prod(shape)
        return self.op("Reshape", x, self.integers(target), shape=tuple(shape))

    def transpose(self, x: Value, *order: int) -> Value:
        return self.op("Transpose", x, shape=tuple(x.shape[axis] for axis in order), perm=order)

    def constant(self, array: Array) -> Value:
        name = f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(array, name))
        return Value(name, array.shape)

    def multiply(self, products: int) -> None:
        self.seconds += products * _SECONDS_PER_PRODUCT

    def _value(self, name: str, shape: Shape) -> Value:
        self.seconds += math.prod(shape) * _SECONDS_PER_ELEMENT
        return Value(name, shape)

    def _weight(self, drawn: _Normal | _Bytes) -> Value:
        name = f"w{len(self._weights)}"
        self._weights[name] = drawn
        return self._value(name, drawn.shape)


def _declare(name: str, dims: Sequence[int | str | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, dims)
