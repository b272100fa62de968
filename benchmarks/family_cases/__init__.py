"""Each kernel family has a module here, with one list of cases.

The tests check each case on every instruction set, and benchmarks/families.py times it.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx

Array: TypeAlias = np.typing.NDArray[Any]


@dataclass(frozen=True)
class Case:
    name: str
    variants: set[str]
    """Exactly these have to run, by the names that the C gives to `gp_trace`."""
    body: str
    """It is ONNX text that computes `y`."""
    inputs: Mapping[str, tuple[int, ...]]
    weights: Mapping[str, Array] = field(default_factory=dict)
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def model(self, dtype: str = "float32") -> onnx.ModelProto:
        element = "float" if dtype == "float32" else dtype
        inputs = ", ".join(f"{element}{list(shape)} {name}" for name, shape in self.inputs.items())
        header = '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>'
        model = onnx.parser.parse_model(f"{header} g ({inputs}) => (y) {{ {self.body} }}")
        for name, array in self.weights.items():
            stored = array.astype(dtype) if array.dtype == np.float32 else array
            model.graph.initializer.append(onnx.numpy_helper.from_array(stored, name))
        return model

    def feed(self, dtype: str = "float32") -> dict[str, Array]:
        random = np.random.default_rng(0)
        return {
            name: random.standard_normal(shape, np.float32).astype(dtype, copy=False)
            for name, shape in self.inputs.items()
        }


def weights(*shape: int, terms: int = 1) -> Array:
    """Return weights that keep a sum of this many terms near 1."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / np.float32(terms**0.5)


def integers(dtype: str, *shape: int, bits: int = 8) -> Array:
    """Return bytes that fill a range of this many bits, around the middle of their type's."""
    middle, reach = (128 if dtype == "uint8" else 0), 2 ** (bits - 1)
    return (
        np.random.default_rng(shape).integers(middle - reach, middle + reach, shape).astype(dtype)
    )


def cases_of(family: str) -> list[Case]:
    cases: list[Case] = importlib.import_module(f"{__name__}.{family}").CASES
    return cases
