"""Results as JSON. docs/reports.md has the schema."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphpass.formats.text.ci_commands import without_ci_commands

SCHEMA_VERSION = 1


def to_json(command: str, *parts: object) -> str:
    """Each part is a dataclass or a mapping, whose keys become those of the document."""
    document = {"schema": SCHEMA_VERSION, "command": command}
    for part in parts:
        document |= _plain(part)
    text = json.dumps(document, indent=2, allow_nan=False)
    return without_ci_commands(text, "\\u{:04x}") + "\n"


def _plain(value: object) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return 1e308  # JSON has no infinity, and a number keeps a reader's comparisons working
    return str(value) if isinstance(value, Path) else value
