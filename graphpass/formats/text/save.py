"""This module writes a model as text that parses back to the same model."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from graphpass.errors import InputError
from graphpass.formats.save import to_proto, weight_bytes
from graphpass.formats.text.parse import parse_syntax
from graphpass.formats.text.patches import apply_patches, patch_lines
from graphpass.formats.text.printer import print_model

_MAX_WEIGHT_BYTES = 2**29  # text takes three times as much, and the parser stops at 2 GiB


def save_text(model: ir.Model, path: Path) -> Path:
    if weight_bytes(model) > _MAX_WEIGHT_BYTES:
        raise InputError(f"cannot write {path.name}: the weights are too large for text. Use .onnx")
    wanted, text = to_proto(model), print_model(model)
    try:
        parsed = parse_syntax(text, path.name)
    except InputError as error:
        raise InputError(f"ONNX text cannot hold this model. Use .onnx\n{error}") from error
    patches = list(patch_lines(wanted, parsed))
    apply_patches(parsed, patches)
    if lost := next(patch_lines(wanted, parsed), None):
        raise InputError(
            f"ONNX text cannot hold this model. Use .onnx. It would lose: {lost[:200]}"
        )
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write(text)
        file.writelines(f"{line}\n" for line in patches)
    return path
