"""The arrays inside a result, which may be a tensor, a sequence, a map or an optional."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphpass.graph.constants import Array


def leaves(result: Any) -> list[Array]:
    if isinstance(result, Mapping):
        keys = np.array([str(key) for key in result], object)
        values = np.array(list(result.values()))
        return [keys, values.astype(np.float32) if values.dtype.kind == "f" else values]
    if isinstance(result, list):
        return [leaf for item in result for leaf in leaves(item)]
    return [] if result is None else [np.asarray(result)]


def is_text(array: Array) -> bool:
    return array.dtype.kind in "OU"


def numbers(result: Any) -> Array:
    """A tensor itself. The parts of another result are stacked if they can be, or else joined."""
    numeric = [leaf for leaf in leaves(result) if not is_text(leaf)] or [np.zeros(0)]
    if len(numeric) == 1:
        return numeric[0]
    if len({leaf.shape for leaf in numeric}) == 1:
        return np.stack(numeric)
    return np.concatenate([leaf.ravel() for leaf in numeric])


def form_problem(expected: Any, actual: Any) -> str | None:
    """How two results differ in anything but their numbers."""
    want, got = leaves(expected), leaves(actual)
    if type(expected) is not type(actual) or len(want) != len(got):
        return f"{_form(actual)} in place of {_form(expected)}"
    for a, b in zip(want, got, strict=True):
        if a.dtype != b.dtype or a.shape != b.shape:
            return f"{_form(b)} in place of {_form(a)}"
        if is_text(a) and not np.array_equal(a, b):
            return "the strings differ"
    return None


def _form(result: Any) -> str:
    if isinstance(result, np.ndarray):
        return f"{result.dtype}{list(result.shape)}"
    return "nothing" if result is None else f"a {type(result).__name__} of {len(result)}"
