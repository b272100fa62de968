"""A library says what it holds in one embedded record, which is read without loading it."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from graphpass.graph.domains import GROUP_DOMAINS

_SYMBOL = "graphpass_kernel_library_"
_VERSION = 3
_PREFIX = "graphpass manifest "
_RECORD = re.compile(rf"{_PREFIX}(\{{[^\0]*\}})\0".encode())


@dataclass(frozen=True)
class Manifest:
    domains: list[str]
    """The domains of the models that the library serves. Any kernel may be missing."""
    providers: list[str]

    def in_c(self) -> str:
        """Return a definition, whose name tells the version of the format."""
        text = json.dumps(_PREFIX + json.dumps(asdict(self)))
        return f"GP_EXPORTED const char {_SYMBOL}{_VERSION}[] = {text};"


def read_manifest(path: Path) -> Manifest | None:
    """Return None for a file that graphpass has not built."""
    code = path.read_bytes() if path.is_file() else b""
    if _SYMBOL.encode() not in code:
        return None
    if (record := _RECORD.search(code)) is not None:
        try:
            stored = json.loads(record[1])
            return Manifest(stored["domains"], stored["providers"])
        except (ValueError, KeyError):  # It is damaged, and so serves no model.
            return Manifest([], [])
    # Libraries of the versions 1 and 2 have no record, but hold the same facts as strings.
    domains = {
        found[0][:-1].decode() for found in re.finditer(GROUP_DOMAINS.encode() + b"\0", code)
    }
    return Manifest(
        sorted(domains), ["cpu", "cuda"] if b"graphpass_cuda_kernels" in code else ["cpu"]
    )


def is_kernel_library(path: Path) -> bool:
    """Whether the file is the output of some build, and so may be replaced by another."""
    return read_manifest(path) is not None


def has_kernels_for(library: Path, provider: str) -> bool:
    manifest = read_manifest(library)
    return manifest is not None and provider in manifest.providers
