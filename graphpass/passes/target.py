"""What a model is optimized for."""

from __future__ import annotations

from dataclasses import dataclass, replace

from graphpass.kernels.backend import Backend


@dataclass(frozen=True)
class Target:
    name: str
    pipeline: str
    """The passes that run unless others are asked for."""
    gradient_pipeline: str
    backend: Backend
    """The fusion passes follow its rules."""
    has_kernels: bool
    """Without kernels, `lower` inlines every group and no library is built."""
    on_request: tuple[str, ...] = ()
    """The passes of the default pipeline that are left out unless the user asks for them."""

    def for_gradients(self) -> Target:
        return replace(self, pipeline=self.gradient_pipeline)
