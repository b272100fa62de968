"""Where a graph's data comes from: its inputs, its constants, and its module's attributes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphpass.errors import suggestion
from graphpass.frontends.pins import Pins
from graphpass.frontends.torchscript.aliasing import Tensor
from graphpass.frontends.torchscript.emitter import Emitter
from graphpass.frontends.torchscript.syntax import (
    Block,
    ConversionError,
    Definition,
    Statement,
    TensorLiteral,
)
from graphpass.frontends.torchscript.types import DTYPE_NAMES, NUMBER_TYPES, TensorType, tensor_type
from graphpass.frontends.torchscript.usage import (
    PartialShape,
    index_inputs,
    shapes_from_usage,
    wrapped_numbers,
)
from graphpass.frontends.torchscript.weights import read_weights
from graphpass.graph.constants import Array
from graphpass.shapes.dims import symbol
from graphpass.shapes.fact import Fact

_RNN_WEIGHT = re.compile(r"(weight|bias)_(ih|hh)_l(\d+)(_reverse)?")


@dataclass(frozen=True)
class Supplements:
    """The user supplies what the text of a graph does not say."""

    pins: Pins = field(default_factory=Pins)
    weights: Path | None = None
    dtypes: Mapping[str, str] = field(default_factory=dict)
    """The keys are inputs, and "*" stands for each that has no type."""
    examples: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Module:
    prefix: str


def plain_name(name: str) -> str:
    """Drops the number that torch adds to make a name unique."""
    return re.sub(r"(?<=\D)\.\d+$", "", name)


class Parameters:
    def __init__(self, emitter: Emitter, graph: Block, supplements: Supplements) -> None:
        self._e, self._root = emitter, emitter.builder
        self._given = supplements
        self._weights = None if supplements.weights is None else read_weights(supplements.weights)
        self._usage, self._indices = shapes_from_usage(graph), index_inputs(graph)
        self._wrapped = wrapped_numbers(graph)
        self._tensors: dict[str, Tensor] = {}
        self.guessed: dict[str, int] = {}
        """Nothing tells the rank of these inputs, so they were given this one."""
        self.unbound: list[str] = []
        """These weights became inputs."""
        self.replaced: set[str] = set()
        """The values of these constants were not taken from the text."""

    def argument(self, definition: Definition, name: str) -> Any:
        kind = definition.type
        if kind.startswith(("__torch__", "ClassType")):
            return Module("")
        supplied = {*self._given.pins.shapes, *self._given.examples}
        if kind == "NoneType" or (kind.endswith("?") and not supplied & {name, f"{name}_0"}):
            return None
        if kind.startswith("("):
            kinds = re.findall(r"\w+(?:\([^()]*\))?", kind)
            parts = (Definition(definition.name, part, definition.offset) for part in kinds)
            return tuple(self.argument(part, f"{name}_{i}") for i, part in enumerate(parts))
        if kind in NUMBER_TYPES:
            return self._e.number(self._input(name, NUMBER_TYPES[kind], []))
        if tensor_type(kind) is None:
            raise ConversionError(
                f"an input of the type {kind} is not supported", definition.offset
            )
        return self._tensor(name, definition)

    def constant(self, definition: Definition, attributes: Mapping[str, Any]) -> Any:
        value: Any = attributes.get("value")
        if not isinstance(value, TensorLiteral):
            convert = {"bool": bool, "float": float}.get(definition.type)
            if convert is not None:
                return convert(value)
            return list(value) if isinstance(value, list) else value
        if definition.type in NUMBER_TYPES and value.numbers:
            return value.numbers[0]
        declared = tensor_type(definition.type)
        if declared is None:
            raise ConversionError("the text leaves this constant out. Print the unfrozen module")
        is_attribute = definition.name.startswith("self.")
        name = definition.name.removeprefix("self.")
        if value.numbers is None or (is_attribute and name in (self._weights or {})):
            self.replaced.add(definition.name)
            return self._weight(name if is_attribute else f"constant_{name}", definition)
        dtype = None if declared.dtype is None else declared.dtype.numpy()
        # A tensor of one element is printed without its shape.
        shape = value.shape or (1,) * len(declared.shape or ())
        constant = self._root.constant(np.array(value.numbers, dtype).reshape(shape))
        if definition.name in self._wrapped:
            self._e.wrapped_numbers.add(constant)
        return Tensor(self._e, constant)

    def attribute(self, module: Module, statement: Statement) -> Any:
        (definition,), own_name = statement.outputs, statement.attributes["name"]
        name, kind = module.prefix + own_name, definition.type
        if kind.startswith("__torch__"):
            return Module(f"{name}.")
        if own_name == "training":
            return False
        is_absent = self._weights is not None and name not in self._weights
        if kind == "NoneType" or (kind.endswith("?") and is_absent):
            return None
        if tensor_type(kind) is not None:
            return self._weight(name, definition)
        if own_name == "_flat_weights" and self._weights is not None:
            return [self._tensor(key, definition) for key in _rnn_weights(self._weights, module)]
        if self._weights is not None and not is_absent:
            return self._weights[name].tolist()
        raise ConversionError(
            f"the text does not hold the value of {name!r} ({kind}). "
            "Add it to the --weights file, or trace the module"
        )

    def _weight(self, name: str, definition: Definition) -> Tensor:
        if self._weights is not None and name not in self._weights:
            hint = suggestion(name, self._weights, or_list=False)
            raise ConversionError(f"{self._given.weights} has no {name!r}. {hint}".strip())
        if self._weights is None and name not in self._tensors:
            self.unbound.append(name)
        return self._tensor(name, definition)

    def _tensor(self, name: str, definition: Definition) -> Tensor:
        if name not in self._tensors:
            declared = tensor_type(definition.type) or TensorType()
            if self._weights is not None and name in self._weights:
                value = self._stored(name, self._weights[name], definition)
            else:
                dtype = self._dtype(name, definition, declared)
                value = self._input(name, dtype, self._shape(name, definition, declared))
            self._tensors[name] = Tensor(self._e, value, home=self._root)
        return self._tensors[name]

    def _stored(self, name: str, array: Array, definition: Definition) -> ir.Value:
        expected = self._usage.get(definition.name, ())
        pairs = zip(array.shape, expected, strict=False)
        if len(expected) == array.ndim and any(want not in (None, got) for got, want in pairs):
            raise ConversionError(
                f"{name!r} is {list(array.shape)} in {self._given.weights}, "
                f"but the graph needs {list(expected)}"
            )
        if array.dtype.kind not in "biu":  # A checkpoint may be stored more narrowly than it runs.
            declared = tensor_type(definition.type) or TensorType()
            array = array.astype(self._dtype(name, definition, declared).numpy())
        return self._root.constant(array, name)

    def _dtype(self, name: str, definition: Definition, declared: TensorType) -> ir.DataType:
        given = self._given.dtypes
        if name not in given and name in self._given.examples:
            return ir.DataType.from_numpy(np.asarray(self._given.examples[name]).dtype)
        if name not in given and (declared.dtype or definition.name in self._indices):
            return declared.dtype or ir.DataType.INT64
        text = given.get(name, given.get("*", "float32"))
        if text not in DTYPE_NAMES:
            raise ConversionError(f"there is no type {text!r}. {suggestion(text, DTYPE_NAMES)}")
        return DTYPE_NAMES[text]

    def _shape(self, name: str, definition: Definition, declared: TensorType) -> list[int | str]:
        pins = self._given.pins
        sizes: PartialShape | None = declared.shape
        if sizes is None and name in self._given.examples:
            sizes = (None,) * np.ndim(self._given.examples[name])
        if sizes is None:
            sizes = self._usage.get(definition.name)
        given = pins.shapes.get(name, pins.shapes.get(definition.name))
        if given is None and sizes is None:
            # A wrong guess makes the model refuse its inputs; it never changes a result.
            self.guessed[name] = 1 if re.search(r"bias|^b(_|\d*$)", name) else 2
            sizes = (None,) * self.guessed[name]
        stem = re.sub(r"\W", "_", name)
        named = [
            f"{stem}_{axis}" if size is None else size for axis, size in enumerate(sizes or ())
        ]
        dims = named if given is None else given
        return [pins.dims.get(dim, dim) if isinstance(dim, str) else dim for dim in dims]

    def _input(self, name: str, dtype: ir.DataType, dims: list[int | str]) -> ir.Value:
        value = ir.val(name, dtype, dims)
        self._root.scope.graph.inputs.append(value)
        shape = tuple(symbol(dim) if isinstance(dim, str) else dim for dim in dims)
        self._e.facts.assume(value, Fact(dtype, shape))
        return value


def _rnn_weights(weights: Mapping[str, Array], module: Module) -> list[str]:
    """Lists the weights as nn.RNNBase does: by layer, then direction, then kind."""
    own = (name.removeprefix(module.prefix) for name in weights if name.startswith(module.prefix))
    matches = filter(None, map(_RNN_WEIGHT.fullmatch, own))
    ordered = sorted(matches, key=lambda m: (int(m[3]), bool(m[4]), m[1] == "bias", m[2] == "hh"))
    return [module.prefix + match[0] for match in ordered]
