"""onnxruntime gives each node that its CUDA provider lacks to the CPU, without a word."""

from __future__ import annotations

from dataclasses import dataclass

from graphpass.errors import InputError
from graphpass.runtime.sessions import Session
from graphpass.runtime.setup import NodesByType

_NAMED_TYPES = 6


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where the nodes of a model ran, under the CUDA provider."""

    model: str
    library: bool
    gpu: NodesByType
    cpu: NodesByType

    def summary(self) -> str:
        subject = f"{self.model}{' with its library' if self.library else ''}"
        on_gpu, on_cpu = (sum(map(len, nodes.values())) for nodes in (self.gpu, self.cpu))
        text = f"{subject} ran {on_gpu} of {on_gpu + on_cpu} nodes on the GPU"
        if not on_cpu:
            return text
        types = sorted(self.cpu, key=lambda op_type: -len(self.cpu[op_type]))
        listed = [f"{len(self.cpu[op_type])} {op_type}" for op_type in types[:_NAMED_TYPES]]
        others = ", and others" if types[_NAMED_TYPES:] else ""
        return f"{text}. On the CPU: {', '.join(listed)}{others}"


def placement_of(session: Session, model: str, library: bool) -> Placement:
    """Raise `InputError` if no node is on the GPU, as a result would then say nothing about it."""
    gpu, cpu = session.placement()
    placement = Placement(model=model, library=library, gpu=gpu, cpu=cpu)
    if not gpu:
        raise InputError(
            f"{placement.summary()}. That tells nothing about CUDA: use --provider cpu"
        )
    return placement
