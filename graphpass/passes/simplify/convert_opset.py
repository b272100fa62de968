"""This pass prepares a model for ONNX's version converter, and runs it."""

from __future__ import annotations

from dataclasses import dataclass

from graphpass.errors import InputError
from graphpass.formats.opset import convert_opset
from graphpass.passes.base import Context, Pass, option
from graphpass.passes.simplify.fold import Fold
from graphpass.passes.simplify.inline import Inline


@dataclass(frozen=True)
class ConvertOpset(Pass):
    """Convert the model to another version of ONNX's operator set.

    Before:  y = Squeeze<axes=[0]>(x), in opset 12
    After:   y = Squeeze(x, axes), in opset 13
    """

    version: int | None = option(None, "the opset to convert to")
    at_least: bool = option(False, "leave a newer one as it is")

    def run(self, context: Context) -> None:
        if self.version is None:
            raise InputError("convert-opset needs a version, as in convert-opset{version=17}")
        current = context.model.opset_imports.setdefault("", self.version)
        if current < self.version or (current > self.version and not self.at_least):
            Inline().run(context)
            Fold().run(context)  # older opsets take as attributes what newer ones may compute
            context.start_over(convert_opset(context.model, self.version))
            context.count("opsets converted")
