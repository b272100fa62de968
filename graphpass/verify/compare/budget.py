"""A budget judges a whole output, for models that differ on purpose."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from graphpass.errors import InputError
from graphpass.graph.constants import Array

_KEY, _VERSION = "graphpass.budget", 1
_LEAST_MASK, _MASK_GAP = 1e3, 30
"""Masks are at least this large, and this many times as large as all else in their output."""


@dataclass(frozen=True)
class Budget:
    """Each bound is by the name of an output, where None stands for the others."""

    max_error: Mapping[str | None, float] = field(default_factory=dict)
    min_cosine: Mapping[str | None, float] = field(default_factory=dict)
    top_k: Mapping[str | None, float] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.max_error or self.min_cosine or self.top_k)

    def covers(self, name: str) -> bool:
        return any(name in bounds or None in bounds for bounds in vars(self).values())

    def error_allowed(self, name: str) -> float | None:
        return _bound(self.max_error, name)

    def breach(self, name: str, expected: Array, actual: Array) -> str | None:
        """Say how a finite result is outside the budget, if it is."""
        most, least = _bound(self.max_error, name), _bound(self.min_cosine, name)
        if most is not None and (error := relative_error(expected, actual)) > most:
            return f"its error of {error:.2g} is over the budget of {most:g}"
        if least is not None and (cosine := least_cosine(expected, actual)) < least:
            return f"its cosine of {cosine:.6f} is under {least:g}"
        return None

    def breach_of_ranks(self, name: str, expected: Array, actual: Array) -> str | None:
        """Do the same for `top_k`, in which an infinite element has its rank too."""
        k = _bound(self.top_k, name)
        if k is not None and (missed := _rows_outside_top(expected, actual, int(k))):
            return f"the reference's largest element is not in its top {k:g}, in {missed} rows"
        return None


def _bound(bounds: Mapping[str | None, float], name: str) -> float | None:
    return bounds.get(name, bounds.get(None))


def relative_error(expected: Array, actual: Array) -> float:
    """Return the relative L2 error of finite floats, and for other types the share that differs."""
    if expected.dtype.kind != "f":
        return float(np.mean(expected != actual)) if expected.size else 0.0
    errors = [0.0]
    for want, got in _parts(expected, actual):
        size, distance = float(np.linalg.norm(want)), float(np.linalg.norm(got - want))
        errors.append(distance / size if size else math.inf if distance else 0.0)
    return max(errors)


def least_cosine(expected: Array, actual: Array) -> float:
    cosines = [1.0]
    for want, got in _parts(expected, actual):
        norms = float(np.linalg.norm(want) * np.linalg.norm(got))
        cosines.append(float(want @ got) / norms if norms else float(np.array_equal(want, got)))
    return min(cosines)


def _parts(expected: Array, actual: Array) -> Iterator[tuple[Array, Array]]:
    """Yield masks such as -1e9 apart from the rest, whose errors they would hide.

    Each part is scaled so that its squares neither overflow nor vanish.
    """
    want, got = expected.ravel(), actual.ravel()
    sizes = np.abs(want, dtype=np.promote_types(want.dtype, np.float32))
    is_large = sizes >= _LEAST_MASK
    parts: list[Array | slice] = [slice(None)]
    if is_large.any():
        rest = sizes.max(where=~is_large, initial=0)
        if rest and sizes.min(where=is_large, initial=np.inf) >= _MASK_GAP * rest:
            parts = [is_large, ~is_large]
    for part in parts:
        peak = float(sizes[part].max(initial=0)) or 1.0
        with np.errstate(over="ignore"):
            yield (
                np.divide(want[part], peak, dtype=np.float64),
                np.divide(got[part], peak, dtype=np.float64),
            )


def _rows_outside_top(expected: Array, actual: Array, k: int) -> int:
    """A row is the last axis. A tie counts against the candidate, unless the reference has it."""
    if expected.dtype.kind != "f" or not expected.size:
        return int(np.count_nonzero(expected != actual))
    want, got = np.atleast_1d(np.nan_to_num(expected), np.nan_to_num(actual))
    is_top = want == want.max(axis=-1, keepdims=True)
    best = got.max(axis=-1, keepdims=True, where=is_top, initial=-np.inf)
    return int(np.count_nonzero(((got >= best) & ~is_top).sum(axis=-1) >= k))


def record_budget(model: ir.Model, precision: int, budget: Budget) -> None:
    names = (value.name or "" for value in model.graph.outputs)
    errors = {name: budget.error_allowed(name) for name in names}
    record = {"version": _VERSION, "precision": precision, "max_error": errors}
    model.metadata_props[_KEY] = json.dumps(record)


def recorded_budget(model: ir.Model, label: str) -> Budget:
    """Return the budget within which `optimize` made the model. Most have an empty one."""
    if _KEY not in model.metadata_props:
        return Budget()
    try:
        record = json.loads(model.metadata_props[_KEY])
        if record["version"] != _VERSION:
            raise InputError(f"{label}: its budget needs a later graphpass. Or give --max-error")
        errors: dict[str | None, float] = {n: float(e) for n, e in record["max_error"].items()}
        if not all(0 <= error < math.inf for error in errors.values()):
            raise ValueError(errors)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{label}: its metadata {_KEY} is damaged. Give --max-error") from error
    return Budget(max_error=errors)
