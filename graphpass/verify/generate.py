"""Making up inputs that a model accepts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from graphpass import limits
from graphpass.errors import RunError, TooMuchWorkError
from graphpass.graph.constants import Array
from graphpass.graph.walk import all_nodes
from graphpass.runtime.evaluate import EXCHANGEABLE_DTYPES
from graphpass.runtime.setup import Feed
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import static_size
from graphpass.verify.branches import Branches
from graphpass.verify.feeds import Case, required_inputs
from graphpass.verify.hints import Hints, read_hints
from graphpass.verify.sizes import LADDERS, Shapes, Sizing, candidate_shapes
from graphpass.verify.ties import read_ties

_SPARE_CASES = 8
"""Tried while a branch is untaken, and kept only if they take one."""
_KNOB_SIZE = 4
"""A float input this small is likely a speed or a temperature, and has to be near 1."""
_WORDS = ("one", "Two", "three 3", "")


class Runner(Protocol):
    def __call__(self, feed: Feed, *, seconds: float | None) -> Feed: ...


@dataclass(frozen=True)
class _Style:
    turn: int
    """Picks among the values that steer a model, so that the cases take different branches."""
    sign: int = 0
    """+1 or -1 gives every float that sign."""


def generate_cases(
    model: ir.Model, run: Runner, seed: int, branches: Branches | None = None
) -> Iterator[tuple[Case, Feed]]:
    """Yield cases on which `run` succeeds, with its results. Raises `RunError` if none does."""
    generator = _Generator(model, seed)
    plans = [(ladder, _Style(turn)) for turn, ladder in enumerate(LADDERS)]
    if any(node.op_type == "If" for node in all_nodes(model)):
        plans += [(LADDERS[0], _Style(1, sign=1)), (LADDERS[1], _Style(0, sign=-1))]
    spare = [(LADDERS[turn % 2], _Style(turn)) for turn in range(2, 2 + _SPARE_CASES)]
    errors: list[RunError] = []
    found = 0
    for number, (ladder, style) in enumerate([*plans, *spare]):
        is_spare = number >= len(plans)
        if is_spare and (not found or branches is None or branches.are_all_taken):
            break
        try:
            feed, results = generator.first_that_runs(run, ladder, style)
        except RunError as error:
            errors.append(error)
            if isinstance(error, TooMuchWorkError):
                break
            continue
        if (branches is not None and branches.take(feed)) or not is_spare:
            found += 1
            yield Case(f"generated {found}", feed), results
        if not model.graph.inputs:
            return
    if not found:
        raise errors[0]


class _Generator:
    def __init__(self, model: ir.Model, seed: int) -> None:
        self.inputs = required_inputs(model)
        self._defaults = [value for value in model.graph.inputs if value.is_initializer()]
        self._random = np.random.default_rng(seed)
        facts = Facts(model)
        for value in (value for node in model.graph for value in node.outputs):
            size, dtype = static_size(facts[value].shape), facts[value].dtype
            if (
                size
                and dtype in EXCHANGEABLE_DTYPES
                and size * dtype.itemsize > limits.MAX_GENERATED_VALUE_BYTES
            ):
                raise TooMuchWorkError(f"its value {value.name!r} has {size:,} elements")
        self.ties = read_ties(model, self.inputs, facts)
        self._hints = {value: read_hints(value, facts) for value in self.inputs}

    def first_that_runs(
        self, run: Runner, ladder: Sequence[Sizing], style: _Style
    ) -> tuple[Feed, Feed]:
        errors = []
        for shapes in candidate_shapes(self.inputs, self.ties, ladder):
            try:
                return self._attempt(run, shapes, style)
            except TooMuchWorkError:
                raise
            except RunError as error:
                errors.append(error)
        raise errors[0]

    def _attempt(self, run: Runner, shapes: Shapes, style: _Style) -> tuple[Feed, Feed]:
        if any(math.prod(shape) > limits.MAX_GENERATED_ELEMENTS for shape in shapes.values()):
            raise RunError("its inputs are too large to generate")
        feed = self._feed(shapes, style)
        results = run(feed, seconds=limits.MAX_GENERATED_SECONDS)
        if not style.sign and any(map(_is_all_nan, results.values())):
            # A logarithm or a root, and NaN agrees with anything that is NaN too.
            return self._attempt(run, shapes, _Style(style.turn, sign=1))
        return feed, results

    def _feed(self, shapes: Shapes, style: _Style) -> Feed:
        rows = (shape[1] for shape in shapes.values() if len(shape) > 1)
        length = next(itertools.chain(rows, [1]))
        feed: Feed = {}
        for value in self.inputs:
            name, kind = value.name or "", value.type
            while isinstance(kind, ir.OptionalType):
                kind = kind.elem_type
            if kind is None or kind.dtype is None:
                raise RunError(f"the type of its input {name!r} is not declared")
            count = 2 if isinstance(kind, ir.SequenceType) else 1
            hints = self._hints[value]
            arrays = [
                self._array(kind.dtype, shapes[name], hints, style, length) for _ in range(count)
            ]
            feed[name] = arrays if isinstance(kind, ir.SequenceType) else arrays[0]
        if style.turn == 1:  # an optimizer must not have taken a default for a constant
            for value in self._defaults:
                if value.const_value is not None and value.const_value.dtype.is_floating_point():
                    default = value.const_value.numpy()
                    feed[value.name or ""] = np.asarray(default * 1.25, default.dtype)
        return feed

    def _array(
        self, dtype: ir.DataType, shape: tuple[int, ...], hints: Hints, style: _Style, length: int
    ) -> Array:
        data: Any
        if dtype == ir.DataType.STRING:
            return np.array(self._random.choice(_WORDS, shape), object)
        if dtype == ir.DataType.BOOL and math.prod(shape) == 1:
            data = style.turn % 2 == 0
        elif hints.is_mask:
            data = _mask(shape, style)
        elif dtype == ir.DataType.BOOL:
            data = self._random.random(shape) < 0.7
        elif dtype.is_floating_point():
            data = self._floats(shape, style)
        else:
            data = self._integers(dtype, shape, hints, style, length)
        return np.broadcast_to(data, shape).astype(dtype.numpy())

    def _floats(self, shape: tuple[int, ...], style: _Style) -> Any:
        if math.prod(shape) <= _KNOB_SIZE and len(shape) <= 1 and style.turn < 2:
            return self._random.uniform(0.5, 1.5, shape) * (style.sign or 1)
        normal = self._random.standard_normal(shape)
        return np.abs(normal) * style.sign if style.sign else normal

    def _integers(
        self, dtype: ir.DataType, shape: tuple[int, ...], hints: Hints, style: _Style, length: int
    ) -> Any:
        if hints.table_size is not None:
            return self._random.integers(0, hints.table_size, shape)
        if hints.tested and math.prod(shape) == 1:
            choices = [*hints.tested, hints.tested[0] // 2, hints.tested[-1] + 1]
            return choices[style.turn % len(choices)]
        if hints.is_length:
            return np.maximum(length - np.arange(math.prod(shape)).reshape(shape), 1)
        if dtype.itemsize == 1:  # pixels or quantized data
            return self._random.integers(int(dtype.min), int(dtype.max), shape, endpoint=True)
        return self._random.integers(1, 4 if math.prod(shape) <= _KNOB_SIZE else 10, shape)


def _mask(shape: tuple[int, ...], style: _Style) -> Array:
    """Ones, and in some cases padding at the end of the last row."""
    mask = np.ones(shape)
    if style.turn == 1 and mask.size and shape:
        mask.reshape(-1, shape[-1])[-1, shape[-1] - shape[-1] // 4 :] = 0
    return mask


def _is_all_nan(result: Any) -> bool:
    is_float = isinstance(result, np.ndarray) and result.dtype.kind == "f" and result.size > 0
    return is_float and bool(np.isnan(result).all())
