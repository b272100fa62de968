"""Whether results tell anything. Two models agree on an empty output whatever they compute."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any

import numpy as np

from graphpass.graph.constants import Array
from graphpass.runtime.setup import Feed
from graphpass.verify.compare.results import is_text, leaves, numbers
from graphpass.verify.compare.tolerance import Tolerance

_ABOVE_FLOOR, _ABOVE_ROUNDING = 100, 4
"""A result has to vary by these multiples of the absolute and the relative error that pass."""


class _Lack(enum.Enum):
    """What is wrong with a result. Each is closer to evidence than the one before."""

    EMPTY = "is always empty"
    NOT_FINITE = "is always NaN or infinite"
    CONSTANT = "is constant"
    FAINT = "varies by too little for the tolerance"


class Evidence:
    """Results are collected until each of some values has shown that it follows the inputs."""

    def __init__(self, names: Iterable[str], tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        self._lacks = dict.fromkeys(names, _Lack.EMPTY)
        self._earlier: dict[str, list[Array]] = {name: [] for name in self._lacks}

    def lacking(self) -> dict[str, str]:
        """The values without evidence so far, each with the reason."""
        return {name: lack.value for name, lack in self._lacks.items()}

    def add(self, results: Feed, is_given: bool = False) -> bool:
        """Return whether a value has gained its evidence.

        Generated inputs may leave a network silent, so that only its last bias comes out. Their
        results thus have to differ from each other. Those of the user's inputs count alone.
        """
        count, order = len(self._lacks), list(_Lack).index
        for name in self._lacks.keys() & results.keys():
            if (lack := self._lack(name, results[name], is_given)) is None:
                del self._lacks[name]
            else:
                self._lacks[name] = max(self._lacks[name], lack, key=order)
        return len(self._lacks) < count

    def _lack(self, name: str, result: Any, is_given: bool) -> _Lack | None:
        data = numbers(result)
        if not data.size:
            texts = [str(text) for leaf in leaves(result) if is_text(leaf) for text in leaf.flat]
            data = np.array([hash(text) for text in texts], np.int64)
        if not data.size:
            return _Lack.EMPTY
        finite = data[np.isfinite(data)] if data.dtype.kind == "f" else data
        if not finite.size:
            return _Lack.NOT_FINITE
        earlier = list(self._earlier[name])
        self._earlier[name].append(data)
        if data.size > 1:
            lack = self._lack_between(name, finite.min(), finite.max())
            if lack is not None or is_given or data.dtype.kind != "f":
                return lack
        elif is_given:
            is_float = data.dtype.kind == "f"
            return self._lack_between(name, data, np.zeros_like(data)) if is_float else None
        lacks = [self._lack_between(name, *_overlap(data, other)) for other in earlier]
        if None in lacks:
            return None
        return _Lack.FAINT if _Lack.FAINT in lacks else _Lack.CONSTANT

    def _lack_between(self, name: str, a: Any, b: Any) -> _Lack | None:
        """None if two arrays differ clearly somewhere."""
        if a.dtype.kind != "f":
            return None if np.any(a != b) else _Lack.CONSTANT
        rtol = self._tolerance.base(name, a.dtype)
        atol = _ABOVE_FLOOR * rtol * self._tolerance.floor(name, a.dtype)
        if (given := self._tolerance.given(name)) is not None:
            atol = given[1]
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = np.nan_to_num(np.abs(np.subtract(a, b, dtype=np.float64)), posinf=0)
            if np.any(gaps > atol + _ABOVE_ROUNDING * rtol * np.minimum(np.abs(a), np.abs(b))):
                return None
        return _Lack.FAINT if gaps.any() else _Lack.CONSTANT


def _overlap(a: Array, b: Array) -> tuple[Array, Array]:
    """The parts of two arrays that have the same indices."""
    if a.ndim != b.ndim:
        a, b = a.ravel(), b.ravel()
    corner = tuple(slice(min(sizes)) for sizes in zip(a.shape, b.shape, strict=True))
    return a[corner], b[corner]
