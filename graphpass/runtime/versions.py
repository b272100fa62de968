"""What the installed onnxruntime is too old for."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from graphpass.errors import InputError, RunError
from graphpass.runtime.sessions import run_once
from graphpass.runtime.setup import SessionSetup

_SURE_OPSET, _SURE_IR_VERSION = 23, 11
"""Every onnxruntime that graphpass works with takes these."""


def require_support(model: ir.Model, label: str) -> None:
    opset = model.opset_imports.get("", 0)
    if opset > _SURE_OPSET and not _runs(opset, _SURE_IR_VERSION):
        known = range(min(opset, onnx.defs.onnx_opset_version()), _SURE_OPSET, -1)
        newest = next((n for n in known if _runs(n, _SURE_IR_VERSION)), _SURE_OPSET)
        raise InputError(
            f"{label}: its opset {opset} is newer than onnxruntime's {newest}. "
            f"Upgrade onnxruntime, or export the model for opset {newest}"
        )
    if model.ir_version > _SURE_IR_VERSION and not _runs(_SURE_OPSET, model.ir_version):
        raise InputError(
            f"{label}: its IR version {model.ir_version} is newer than onnxruntime's. "
            "Upgrade onnxruntime, or save the model with an older ir_version"
        )


def _runs(opset: int, ir_version: int) -> bool:
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} g () => (y) {{ y = Constant <value_int = 0> () }}")
    try:
        run_once(SessionSetup(model.SerializeToString(), threads=1), {})
    except RunError:
        return False
    return True
