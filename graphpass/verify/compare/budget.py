"""A budget judges a whole output, for models that differ on purpose."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from graphpass.errors import InputError
from graphpass.graph.constants import Array
from graphpass.verify.compare.results import numbers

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

    def cosine_required(self, name: str) -> float | None:
        return _bound(self.min_cosine, name)

    def top_k_of(self, name: str) -> int | None:
        k = _bound(self.top_k, name)
        return None if k is None else int(k)

    def refuse_empty_gates(self, sets: Collection[Mapping[str, Any]]) -> None:
        """Raise `InputError` for a bound that every result of an output's shapes would meet."""
        for name in dict.fromkeys(name for outputs in sets for name in outputs):
            results = [numbers(outputs[name]) for outputs in sets if name in outputs]
            if not (results := [data for data in results if data.size]):
                continue
            width = max(as_rows(data).shape[1] for data in results)
            is_float = results[0].dtype.kind == "f"
            rows = f"its rows have {width} element{'s' * (width > 1)}"
            if is_float and (_bound(self.top_k, name) or 0) >= width:
                flag, cause = "--top-k", rows
            elif _bound(self.min_cosine, name) is not None and width == 1:
                flag, cause = "--min-cosine", rows
            elif not is_float and (_bound(self.max_error, name) or 0) >= 1:
                flag, cause = "--max-error", "it lets every element differ"
            else:
                continue
            raise InputError(
                f"{flag} compares nothing in the output {name!r}, as {cause}. "
                f"Give that output another bound, and name the others as in {flag} OUTPUT=X"
            )

    def breach(self, name: str, expected: Array, actual: Array) -> str | None:
        """Say how a finite result is outside the budget, if it is."""
        most, least = _bound(self.max_error, name), _bound(self.min_cosine, name)
        if most is not None and (error := relative_error(expected, actual)) > most:
            return f"its error of {error:.2g} is over the budget of {most:g}"
        if least is not None and (cosine := least_cosine(expected, actual)) < least:
            return f"a row's cosine of {cosine:.6f} is under {least:g}"
        return None

    def breach_of_ranks(self, name: str, expected: Array, actual: Array) -> str | None:
        """Do the same for `top_k`, in which an infinite element has its rank too."""
        k = _bound(self.top_k, name)
        if k is not None and (missed := _rows_outside_top(expected, actual, int(k))):
            return f"the reference's largest element is not in its top {k:g}, in {missed} rows"
        return None


def _bound(bounds: Mapping[str | None, float], name: str) -> float | None:
    return bounds.get(name, bounds.get(None))


def dot(a: Array, b: Array) -> float:
    """BLAS would start threads, which take many times as long on a busy machine."""
    return float(np.einsum("i,i", a, b))


def relative_error(expected: Array, actual: Array) -> float:
    """Return the relative L2 error of finite floats, and for other types the share that differs."""
    if expected.dtype.kind != "f":
        return float(np.mean(expected != actual)) if expected.size else 0.0
    errors = [0.0]
    for want, got in _parts(expected.ravel(), actual.ravel()):
        size, distance = (math.sqrt(dot(part, part)) for part in (want, got - want))
        errors.append(distance / size if size else math.inf if distance else 0.0)
    return max(errors)


def least_cosine(expected: Array, actual: Array) -> float:
    """Return the least among the rows."""
    least = 1.0
    for want, got in _parts(as_rows(expected), as_rows(actual), axis=-1) if expected.size else ():
        with np.errstate(over="ignore", invalid="ignore"):
            norms = np.sqrt(np.vecdot(want, want) * np.vecdot(got, got))
            cosines = np.where(norms > 0, np.vecdot(want, got) / norms, (want == got).all(-1))
        least = min(least, float(np.nan_to_num(cosines).min()))
    return least


def as_rows(data: Array) -> Array:
    """A row runs along the last axis, but for the axes of 1 that a pooled image keeps."""
    shape = data.shape
    while len(shape) > 2 and shape[-1] == 1:
        shape = shape[:-1]
    return data.reshape(-1, shape[-1] if shape else 1)


def _parts(want: Array, got: Array, axis: int | None = None) -> Iterator[tuple[Array, Array]]:
    """Yield masks such as -1e9 apart from the rest, whose errors they would hide.

    Each part has zeros in place of the other, and is scaled along `axis` so that its squares
    neither overflow nor vanish.
    """
    sizes = np.abs(want, dtype=np.promote_types(want.dtype, np.float32))
    is_large = sizes >= _LEAST_MASK
    parts: list[Array | bool] = [True]
    if is_large.any():
        rest = sizes.max(where=~is_large, initial=0)
        if rest and sizes.min(where=is_large, initial=np.inf) >= _MASK_GAP * rest:
            parts = [is_large, ~is_large]
    for part in parts:
        peak = sizes.max(axis, keepdims=True, where=part, initial=0)
        scale = part / np.where(peak > 0, peak, 1).astype(np.float64)
        with np.errstate(over="ignore"):
            yield want * scale, got * scale


def _rows_outside_top(expected: Array, actual: Array, k: int) -> int:
    """A tie counts against the candidate, unless the reference has it."""
    if expected.dtype.kind != "f" or not expected.size:
        return int(np.count_nonzero(expected != actual))
    want, got = (as_rows(np.nan_to_num(data)) for data in (expected, actual))
    is_top = want == want.max(axis=-1, keepdims=True)
    best = got.max(axis=-1, keepdims=True, where=is_top, initial=-np.inf)
    return int(np.count_nonzero(((got >= best) & ~is_top).sum(axis=-1) >= k))


def record_budget(model: ir.Model, precision: int, budget: Budget) -> None:
    names = (value.name or "" for value in model.graph.outputs)
    errors = {name: budget.error_allowed(name) for name in names}
    record = {"version": _VERSION, "precision": precision, "max_error": errors}
    model.metadata_props[_KEY] = json.dumps(record)


def recorded_budget(model: ir.Model) -> Budget:
    """Return the budget within which `optimize` made the model. Most have an empty one."""
    try:
        stored = json.loads(model.metadata_props[_KEY])["max_error"]
        errors: dict[str | None, float] = {name: float(e) for name, e in stored.items()}
    except (ValueError, KeyError, TypeError, AttributeError):  # It would only be quoted.
        return Budget()
    if len(distinct := set(errors.values())) == 1:
        errors = {None: distinct.pop()}
    return Budget(max_error=errors)
