"""What a model is optimized for."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Target:
    name: str
    pipeline: str
    """The passes that run unless others are asked for."""
    gradient_pipeline: str
    has_kernels: bool
    lanes: int = 16
    """The floats in a vector, which onnxruntime's blocked image layout follows too."""

    def for_gradients(self) -> Target:
        return replace(self, pipeline=self.gradient_pipeline)
