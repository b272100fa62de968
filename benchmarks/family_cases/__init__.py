"""Each kernel family has a module here, with one list of cases.

The tests check each case on every instruction set, and benchmarks/kernels.py times it.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx

Array: TypeAlias = np.typing.NDArray[np.float32]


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
        header = '<ir_version: 10, opset_import: ["": 23]>'
        model = onnx.parser.parse_model(f"{header} g ({inputs}) => (y) {{ {self.body} }}")
        for name, array in self.weights.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(dtype), name))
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


def cases_of(family: str) -> list[Case]:
    cases: list[Case] = importlib.import_module(f"{__name__}.{family}").CASES
    return cases
