"""The targets, each with its default pipelines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphpass.backends.cpu.backend import CpuBackend
from graphpass.errors import InputError, suggestion
from graphpass.passes.target import Target

_SIMPLIFY = "inline,simplify,shape-prop,custom"
# What comes after these has no gradient rules, and works on both halves.
_DIFFERENTIATE = (
    f"convert-opset{{version=18,at_least}},{_SIMPLIFY},cut-regions,differentiate,simplify"
)
_FUSE = "pack-matmul,recompose,simplify{compose=false},steer,fuse"

CPU = Target(
    "cpu",
    f"{_SIMPLIFY},pack-conv,decompose,hoist,batchmm,recurrence,attention,{_FUSE},insert-expands,lower",
    f"{_DIFFERENTIATE},pack-conv,decompose,batchmm,{_FUSE},inline-regions,insert-expands,lower",
    CpuBackend(),
    has_kernels=True,
)
PORTABLE = Target(
    "portable",
    _SIMPLIFY,
    f"{_DIFFERENTIATE},decompose,batchmm,recompose,simplify,inline-regions",
    CpuBackend(),
    has_kernels=False,
)
TARGETS = {target.name: target for target in (CPU, PORTABLE)}


def target_with_kernels(provider: str) -> Target | None:
    """Return the target whose kernels run on this provider, if there is one."""
    fitting = (t for t in TARGETS.values() if t.has_kernels and t.backend.provider == provider)
    return next(fitting, None)


def target_for(name: str | None, provider: str = "cpu", arches: Sequence[str] = ()) -> Target:
    """Look a target up by its name. Without one, the provider decides."""
    if name is None:
        target = target_with_kernels(provider) or PORTABLE
    elif name in TARGETS:
        target = TARGETS[name]
    else:
        raise InputError(f"there is no target {name!r}. {suggestion(name, TARGETS)}")
    return replace(target, backend=target.backend.for_arches(arches))
