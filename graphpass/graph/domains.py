"""A written model has its groups in a domain of its own, such as `graphpass.k0123456789ab`.

onnxruntime takes each domain of custom ops only once in one `SessionOptions`. With one for each
set of kernels, any number of libraries can be registered together.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

import onnx_ir as ir

from graphpass.graph.scope import GROUP_DOMAIN
from graphpass.graph.walk import all_nodes

GROUP_DOMAINS = rf"{GROUP_DOMAIN}(\.k[0-9a-f]{{12}})?"

_T = TypeVar("_T")


def is_group_domain(domain: str) -> bool:
    """The plain one is that of a model in the pipeline, and of the first release's models."""
    return re.fullmatch(GROUP_DOMAINS, domain) is not None


def move_to_own_domain(model: ir.Model, kernel_names: Iterable[str]) -> str:
    domain = (
        f"{GROUP_DOMAIN}.k{hashlib.sha256(repr(sorted(kernel_names)).encode()).hexdigest()[:12]}"
    )
    for node in all_nodes(model):
        if node.domain == GROUP_DOMAIN:
            node.domain = domain
    functions = list(model.functions.values())
    model.functions.clear()
    for function in functions:
        if function.domain == GROUP_DOMAIN:
            function.domain = domain
        model.functions[function.identifier()] = function
    for imports in (model.opset_imports, *(function.opset_imports for function in functions)):
        if GROUP_DOMAIN in imports:
            imports[domain] = imports.pop(GROUP_DOMAIN)
    return domain


def qualified(by_name: Mapping[str, _T], domain: str) -> dict[str, _T]:
    """Put the domain before each name, as ONNX text does."""
    return {f"{domain}.{name}": item for name, item in by_name.items()}


def split_qualified(name: str) -> tuple[str, str]:
    domain, _, own = name.rpartition(".")
    return domain or GROUP_DOMAIN, own
