"""How a model is to be run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

Feed: TypeAlias = dict[str, Any]
"""Values by name: arrays, or lists of them for sequences."""

NodesByType: TypeAlias = dict[str, tuple[str, ...]]
"""The names of nodes, by their op type."""


@dataclass(frozen=True)
class SessionSetup:
    model: Path | bytes
    libraries: tuple[Path, ...] = ()
    optimized: bool = False
    """Whether onnxruntime applies its own graph optimizations, as it does for users."""
    threads: int = 0
    """0 leaves the number to onnxruntime."""
    provider: str = "cpu"
    tf32: bool = False
    device: int = 0

    def with_library(self, library: Path | None) -> SessionSetup:
        return self if library is None else replace(self, libraries=(*self.libraries, library))
