"""This analysis bounds the numbers in each value, for all inputs.

A padded token that nobody reads can still reach an output. Its key may outweigh the fill of the
mask, and 0 times its value is NaN if that has overflowed. Bounds prove that neither happens.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphpass.graph.constants import Array, constant_array, constant_number
from graphpass.graph.walk import operand, operands, optional_operand
from graphpass.ops.axes import last_axes, own_axes
from graphpass.ops.contrib import contrib_op
from graphpass.ops.kinds import RESHAPES, ROW_NORMS
from graphpass.ops.standard import attribute, produced_by, standard_op
from graphpass.passes.patterns import Number, Op, Pattern
from graphpass.passes.weights import stored_weight, weight_reader
from graphpass.shapes import dims
from graphpass.shapes.analysis import Facts

_LARGEST_TERM = 1e30
"""A sum of such terms stays finite in float32."""
_LARGEST_TO_SQUARE = 1e15
_LARGEST_EXPONENT = 80
_ROUNDING = 1.01

_X, _GAIN, _SHIFT, _EPSILON = Pattern(), Pattern(), Pattern(), Number()
_MEAN_SQUARE = Op(
    "ReduceMean", Op("Mul", _X, _X, shared=True) | Op("Pow", _X, 2, shared=True), ..., shared=True
)
_RMS = Op("Sqrt", _MEAN_SQUARE + _EPSILON, shared=True)
_UNIT = _X / _RMS | _X * (Op("Reciprocal", _RMS) | Number(1) / _RMS)
"""A row whose mean square is at most 1."""


class Interval(NamedTuple):
    """It holds every element of a value, and so none is NaN."""

    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


def _around_zero(magnitude: float) -> Interval:
    return Interval(-magnitude, magnitude)


def _hull(numbers: Iterable[float]) -> Interval:
    ordered = sorted(numbers)
    return Interval(ordered[0], ordered[-1])


def _times(a: Interval, b: Interval) -> Interval:
    return _hull(x * y for x in a for y in b)


def _total(*terms: Interval) -> Interval:
    return Interval(sum(term.low for term in terms), sum(term.high for term in terms))


def _inverse(a: Interval) -> Interval | None:
    return Interval(1 / a.high, 1 / a.low) if a.low > 0 or a.high < 0 else None


def _any_of(*choices: Interval) -> Interval:
    return _hull(end for choice in choices for end in choice)


def _largest_of(*choices: Interval) -> Interval:
    return Interval(*map(max, zip(*choices, strict=True)))


def _rotated(x: Interval, *tables: Interval) -> Interval:
    return _around_zero(2 * x.magnitude * _any_of(*tables).magnitude)


def _activation(x: Interval, *bias: Interval) -> Interval:
    return _around_zero(_total(x, *bias).magnitude + 2)


_ACTIVATIONS = "BiasGelu FastGelu Gelu HardSwish Mish QuickGelu Softplus Swish".split()
_MOVES = RESHAPES | set("Expand Gather GatherElements GatherND Identity Slice Split".split())
_BY_OPERANDS: dict[str, Callable[..., Interval | None]] = {
    **dict.fromkeys(_MOVES | {"Cast", "Tile", "Transpose"}, lambda x, *_: x),
    **dict.fromkeys(["Concat", "Min"], _any_of),
    **dict.fromkeys(["Cos", "Erf", "Sin", "Tanh"], lambda x: Interval(-1, 1)),
    **dict.fromkeys(["HardSigmoid", "Sigmoid", "Softmax"], lambda x: Interval(0, 1)),
    **dict.fromkeys(_ACTIVATIONS, _activation),
    **dict.fromkeys(["ReduceMax", "ReduceMin"], lambda x, *_: x),
    **dict.fromkeys(["Add", "Sum"], _total),
    "Abs": lambda x: Interval(0, x.magnitude),
    "Div": lambda x, y: (inverse := _inverse(y)) and _times(x, inverse),
    "Exp": lambda x: Interval(0, math.exp(x.high)) if x.high < _LARGEST_EXPONENT else None,
    "Log": lambda x: Interval(math.log(x.low), math.log(x.high)) if x.low > 0 else None,
    "Max": _largest_of,
    "Mul": _times,
    "Neg": lambda x: Interval(-x.high, -x.low),
    "Reciprocal": _inverse,
    "ReduceMean": lambda x, *_: x if x.magnitude <= _LARGEST_TERM else None,
    "Relu": lambda x: Interval(0, max(x.high, 0)),
    "RotaryEmbedding": _rotated,
    "Sqrt": lambda x: Interval(x.low**0.5, x.high**0.5) if x.low >= 0 else None,
    "Sub": lambda x, y: Interval(x.low - y.high, x.high - y.low),
    "Where": lambda _, x, y: _any_of(x, y),
}

_NORM_WEIGHTS = {
    **dict.fromkeys(ROW_NORMS, (1, 2)),
    "EmbedLayerNormalization": (5, 6),
    "SkipLayerNormalization": (2, 3),
    "SkipSimplifiedLayerNormalization": (2, None),
}
"""The operands that hold a norm's gain and its shift."""


class Bounds:
    """`bounds[value]` is an interval, or None. A node must be added before those that read it."""

    def __init__(self, facts: Facts, opset: int) -> None:
        self._facts, self._opset = facts, opset
        self._known: dict[ir.Value, Interval | None] = {}
        self.causes: dict[ir.Value, ir.Node] = {}
        """The node at which the bounds of a value were lost."""

    def __getitem__(self, value: ir.Value) -> Interval | None:
        if value not in self._known:
            self._known[value] = self._by_itself(value)
        return self._known[value]

    def limit(self, value: ir.Value, magnitude: float) -> None:
        """Record a bound that is known in another way."""
        self._known[value] = self._if_it_fits(value, _around_zero(magnitude))

    def add(self, node: ir.Node) -> None:
        sources = [self[value] for value in operands(node)]
        known = [source for source in sources if source is not None]
        found = self._apply_rule(node, known) if len(known) == len(sources) else None
        lost = (self.causes[value] for value in operands(node) if value in self.causes)
        cause = node if len(known) == len(sources) else next(lost, node)
        for index, value in enumerate(node.outputs):
            own = found if index == 0 or node.op_type == "Split" else None
            if index == 3 and found and node.op_type.startswith("Skip"):
                own = _around_zero(sum(source.magnitude for source in known))  # The sum itself.
            self._known[value] = self._by_itself(value) or (own and self._if_it_fits(value, own))
            if self._known[value] is None:
                self.causes[value] = cause

    def _by_itself(self, value: ir.Value) -> Interval | None:
        dtype, array = self._facts[value].dtype, constant_array(value)
        if array is not None and array.size and array.dtype.kind not in "cOSU":
            found = Interval(float(array.min()), float(array.max()))
            return found if all(map(math.isfinite, found)) else None
        if dtype is not None and dtype.is_integer():
            return Interval(float(dtype.min), float(dtype.max))
        return Interval(0, 1) if dtype == ir.DataType.BOOL else None

    def _if_it_fits(self, value: ir.Value, interval: Interval) -> Interval | None:
        dtype = self._facts[value].dtype
        if dtype is None or not dtype.is_floating_point():
            return None
        low, high = interval
        # A positive number must not be rounded to 0 behind the back of a division.
        low = 0 if 0 < low < float(dtype.tiny) else low
        high = 0 if -float(dtype.tiny) < high < 0 else high
        fits = interval.magnitude * _ROUNDING <= float(dtype.max)
        return Interval(low, high) if fits else None

    def _apply_rule(self, node: ir.Node, sources: Sequence[Interval]) -> Interval | None:
        op_type = standard_op(node) or contrib_op(node) or ""
        if op_type in _NORM_WEIGHTS:
            return self._of_norm(node)
        if op_type in ("Conv", "Gemm", "MatMul", "MatMulNBits"):
            return self._of_product(node, sources)
        if op_type == "ConstantOfShape":
            fill = attribute(node, "value")
            return _hull([0 if fill is None else float(fill.numpy().item())])
        if op_type == "Clip":
            # A norm is clipped from below, so that dividing by it is safe.
            is_floor = len(node.inputs) == len(sources) == 2
            return _largest_of(*sources) if is_floor else _any_of(*sources)
        if op_type in ("Elu", "LeakyRelu"):
            slope = max(abs(attribute(node, "alpha", 1)), 1)
            return _around_zero(slope * (sources[0].magnitude + 1))
        if op_type in ("ReduceL2", "ReduceSum"):
            return self._of_sum(node, sources[0])
        if op_type == "Pow" or (op_type == "Mul" and node.inputs[0] is node.inputs[1]):
            power = constant_number(node.inputs[1], 1) if op_type == "Pow" else 2
            if power not in (2, 3) or sources[0].magnitude > _LARGEST_TERM:
                return None
            largest = sources[0].magnitude ** power
            return Interval(0 if power == 2 else -largest, largest)
        found = _BY_OPERANDS[op_type](*sources) if op_type in _BY_OPERANDS else None
        if found and (width := self._width_of_unit_rows(node.outputs[0])):
            return _around_zero(width**0.5)
        return found

    def _of_sum(self, node: ir.Node, terms: Interval) -> Interval | None:
        shape = self._facts[operand(node, 0)].shape or ()
        axes = own_axes(node, len(shape), self._opset)
        count = dims.static_size(tuple(shape[axis] for axis in axes)) if axes else None
        if not count or terms.magnitude > _LARGEST_TO_SQUARE:
            return None
        if node.op_type == "ReduceL2":
            return Interval(0, count * terms.magnitude)
        return Interval(count * terms.low, count * terms.high)

    def _width_of_unit_rows(self, value: ir.Value) -> int:
        """Return the length of the last axis, if the value is a norm that is spelled out."""
        shape = self._facts[value].shape or ()
        match = _UNIT.match(value, len(shape))
        if match is None or last_axes(match.node(_MEAN_SQUARE), len(shape), self._opset) != 1:
            return 0
        return (dims.static_size(shape[-1:]) or 0) if match.number(_EPSILON) > 0 else 0

    def _of_norm(self, node: ir.Node) -> Interval | None:
        shape = self._facts[node.outputs[0]].shape or ()
        axes = own_axes(node, len(shape), self._opset) or [len(shape) - 1]
        width = dims.static_size(shape[axes[0] :])
        reads = [self[v] for v in operands(node) if self._is_float(v)]
        if not width or any(not r or r.magnitude > _LARGEST_TO_SQUARE for r in reads):
            return None
        gain, shift = (self.magnitude(value) for value in _norm_weights(node))
        return (
            _around_zero(width**0.5 * gain + shift) if attribute(node, "epsilon", 1) > 0 else None
        )

    def _of_product(self, node: ir.Node, sources: Sequence[Interval]) -> Interval | None:
        left, right, *others = (source.magnitude for source in sources)
        if node.op_type == "MatMulNBits":
            steps = 2 ** attribute(node, "bits", 4) + self.magnitude(optional_operand(node, 3))
            gain = attribute(node, "K") * steps * others[0]
            return _around_zero(left * gain + self.magnitude(optional_operand(node, 5)))
        if stored_weight(weights := operand(node, 1)) is not None:
            columns = _columns(node)
            gain = float(np.abs(columns).sum(-2, dtype=np.float32).max(initial=0))
        elif depth := dims.static_size(_depth(node, self._facts[weights].shape)):
            gain = depth * right
        else:
            return None
        alpha, beta = (abs(attribute(node, name, 1)) for name in ("alpha", "beta"))
        return _around_zero(max(alpha, 1) * left * gain + beta * sum(others))

    def _is_float(self, value: ir.Value) -> bool:
        dtype = self._facts[value].dtype
        return dtype is None or dtype.is_floating_point()

    def magnitude(self, value: ir.Value | None) -> float:
        if value is None:
            return 0
        return math.inf if (found := self[value]) is None else found.magnitude

    def head_norm(self, value: ir.Value, width: int) -> float:
        """Bound the length of each head, where a head is `width` numbers along the last axis."""
        loosely = math.sqrt(width) * self.magnitude(value)
        while (node := value.producer()) is not None and self._keeps_heads(node, width):
            value = operand(node, 0)
        bias = None
        if add := produced_by(value, "Add"):
            value, bias = sorted(operands(add), key=lambda v: constant_array(v) is not None)
        if (product := produced_by(value, "MatMul") or produced_by(value, "Gemm")) is None:
            return loosely
        if product.op_type == "Gemm":
            if bias is not None or {"alpha", "beta", "transA"} & _changed_attributes(product):
                return loosely
            bias = optional_operand(product, 2)
        return min(loosely, self.projected_norm(product, bias, width))

    def projected_norm(self, product: ir.Node, bias: ir.Value | None, width: int) -> float:
        """Bound the heads of `norm(x) @ weights + bias`, by each head's largest singular value."""
        source = operand(product, 0)
        while (node := source.producer()) and standard_op(node) in RESHAPES:
            source = operand(node, 0)
        weights = _columns(product) if stored_weight(operand(product, 1)) else np.empty(0)
        affine = self._gain_and_shift(source)
        if affine is None or weights.ndim != 2 or weights.shape[1] % width:
            return math.inf
        depth, count = weights.shape
        gain, shift, offset = (
            np.zeros(size) if value is None else constant_array(value)
            for value, size in zip([*affine, bias], [depth, depth, count], strict=True)
        )
        if gain is None or shift is None or offset is None:
            return math.inf
        if (gain.shape, shift.shape, offset.shape) != ((depth,), (depth,), (count,)):
            return math.inf
        heads = (weights * gain.astype(np.float32)[:, None]).T.reshape(-1, width, depth)
        stretch = np.sqrt(np.linalg.eigvalsh(heads @ heads.transpose(0, 2, 1))[:, -1].clip(0))
        centres = (shift.astype(np.float32) @ weights + offset).reshape(-1, width)
        return _ROUNDING * float((depth**0.5 * stretch + np.linalg.norm(centres, axis=1)).max())

    def _keeps_heads(self, node: ir.Node, width: int) -> bool:
        if standard_op(node) not in RESHAPES | {"Split"}:
            return False
        shapes = (self._facts[value].shape or () for value in [operand(node, 0), *node.outputs])
        return all((dims.static_size(shape[-1:]) or 1) % width == 0 for shape in shapes)

    def _gain_and_shift(self, value: ir.Value) -> tuple[ir.Value | None, ir.Value | None] | None:
        """Return the weights of the norm over the last axis that gives a value."""
        node, rank = value.producer(), self._facts[value].rank
        if node is None or value is not node.outputs[0] or self[value] is None:
            return None
        if (standard_op(node) or contrib_op(node)) in _NORM_WEIGHTS:
            is_over_last = node.op_type not in ROW_NORMS or last_axes(node, rank, self._opset) == 1
            return _norm_weights(node) if is_over_last else None
        for match in (_X * _GAIN + _SHIFT | _X * _GAIN).matches(value):
            if self._width_of_unit_rows(match[_X]):
                return match[_GAIN], match.values.get(_SHIFT)
        return None


def _norm_weights(node: ir.Node) -> tuple[ir.Value | None, ir.Value | None]:
    gain, shift = _NORM_WEIGHTS[node.op_type]
    return optional_operand(node, gain), None if shift is None else optional_operand(node, shift)


def _changed_attributes(gemm: ir.Node) -> set[str]:
    defaults = {"alpha": 1, "beta": 1, "transA": 0}
    return {name for name, default in defaults.items() if attribute(gemm, name, default) != default}


def _columns(product: ir.Node) -> Array:
    """Return the stored weights of a product, with its depth on the last axis but one."""
    weights = weight_reader(operand(product, 1))()
    if product.op_type == "Conv":
        return weights.reshape(len(weights), -1).T
    if weights.ndim == 1:
        return weights[:, None]
    return weights.T if attribute(product, "transB", 0) else weights


def _depth(product: ir.Node, right: dims.Shape | None) -> dims.Shape | None:
    if right is None or product.op_type == "Conv":
        return right and right[1:]
    return right[-1:] if attribute(product, "transB", 0) else right[-2:][:1]
