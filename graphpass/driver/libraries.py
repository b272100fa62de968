"""What `optimize`, `grad` and the executor all do with the kernels of a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from graphpass.errors import InputError
from graphpass.graph.scope import GROUP_DOMAIN
from graphpass.graph.walk import nested_graphs
from graphpass.kernels.backend import Backend, CompilerError, NoCompilerError
from graphpass.kernels.loop import Kernel

GROUP = "(fusion group)"


def build_or_note(
    kernels: Mapping[str, Kernel], path: Path, backend: Backend, notes: list[str]
) -> list[str]:
    """Return what the library was built for: nothing, if there is none."""
    try:
        return backend.build(kernels, path) if kernels else []
    except NoCompilerError as error:
        notes.append(f"the model runs without generated kernels, because {error}")
        return []
    except CompilerError as error:
        way_out = "Set CC to another compiler, or use --no-library"
        raise InputError(
            f"cannot build the kernels: {error}. Nothing was written. {way_out}"
        ) from error


def op_counts(model: ir.Model) -> dict[str, int]:
    nodes = (node for graph in nested_graphs(model.graph) for node in graph)
    counts = Counter(GROUP if node.domain == GROUP_DOMAIN else node.op_type for node in nodes)
    return dict(counts.most_common())
