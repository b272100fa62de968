"""The gradients of convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphpass.autodiff.rules.layout import scattered
from graphpass.autodiff.rules.reductions import over_channels
from graphpass.autodiff.tape import Backward, GradientRule, NoRuleError, Traced
from graphpass.ops.windows import auto_pad


class _Windows:
    """How the windows of a node lie on the larger of its image and its result."""

    def __init__(self, s: Backward, window: Traced | list[int]) -> None:
        count = len(s.shape()) - 2
        self.axes = list(range(2, count + 2))
        self.strides = list(s.attribute("strides") or [1] * count)
        self.dilations = list(s.attribute("dilations") or [1] * count)
        self.groups: int = s.attribute("group", 1)
        self.window = s.g.like(window)
        sizes = [s.sizes().pick(self.axes), s.tape.sizes(s.y.value).pick(self.axes)]
        self.image, self.positions = sizes[::-1] if s.node.op_type == "ConvTranspose" else sizes
        self.covered = (self.positions - 1) * self.strides + (self.window - 1) * self.dilations + 1
        self.before = self._padding_before(s)

    def _padding_before(self, s: Backward) -> Traced:
        mode = auto_pad(s.node)
        if s.node.op_type == "ConvTranspose" and (mode != "NOTSET" or s.attribute("output_shape")):
            raise NoRuleError("padding that follows from the shape of its result")
        if not mode.startswith("SAME"):
            pads = s.attribute("pads") if mode == "NOTSET" else None
            return s.tape.ints((pads or [0] * len(self.axes))[: len(self.axes)])
        return ((self.covered - self.image).op("Max", 0) + int(mode == "SAME_LOWER")) / 2

    def padded(self, image: Traced) -> Traced:
        """Pad or crop the image to exactly what the windows cover."""
        return image.op(
            "Pad", self.before.join(self.covered - self.image - self.before), None, self.axes
        )

    def convolved(self, image: Traced, weights: Traced) -> Traced:
        return self.padded(image).op("Conv", weights, **self._settings())

    def spread(self, g: Traced, weights: Traced) -> Traced:
        covered = g.op("ConvTranspose", weights, **self._settings())
        # onnxruntime does not crop one end and pad the other in one step.
        longer = covered.op("Pad", (self.image * 0).join(self.strides), None, self.axes)
        return longer.op("Slice", self.before, self.before + self.image, self.axes)

    def of_weights(self, image: Traced, image_sizes: Traced, g: Traced) -> Traced:
        """Convolve the image with the gradient, with the batch for its channels."""
        batch, channels = image_sizes.pick([0]), image_sizes.pick([1]) / self.groups
        grouped = self.padded(image).reshaped(batch.join([self.groups], channels, self.covered))
        turned = grouped.op("Transpose", perm=[2, 1, 0, *(axis + 1 for axis in self.axes)])
        swap = [1, 0, *self.axes]
        result = turned.reshaped(channels.join(batch * self.groups, self.covered)).op(
            "Conv",
            g.op("Transpose", perm=swap),
            strides=self.dilations,
            dilations=self.strides,
            group=self.groups,
        )
        return result.op("Transpose", perm=swap)

    def _settings(self) -> dict[str, Sequence[int] | int]:
        return {"strides": self.strides, "dilations": self.dilations, "group": self.groups}


def _convolution(s: Backward, index: int) -> Traced:
    if index == 2:
        return over_channels(s, s.g)
    windows = _Windows(s, s.sizes(1).pick(range(2, len(s.shape()))))
    if s.node.op_type == "Conv":
        return windows.of_weights(s.x, s.sizes(), s.g) if index else windows.spread(s.g, s.input(1))
    if index:
        return windows.of_weights(s.g, s.tape.sizes(s.y.value), s.x)
    return windows.convolved(s.g, s.input(1))


def _max_pool(s: Backward, index: int) -> Traced:
    attributes = {**s.attributes(), "storage_order": 0}
    again = s.tape.backward.insert(ir.node("MaxPool", [s.x.value], attributes, num_outputs=2))
    return scattered(s.tape, s.x.value, s.tape(again.outputs[1]), s.g)


def _average_pool(s: Backward, index: int) -> Traced:
    kernel = list(s.attribute("kernel_shape"))
    windows = _Windows(s, kernel)
    box = s.tape(s.tape.backward.constant(np.ones([1, 1, *kernel], s.x.dtype.numpy())))
    # Whatever counts towards a window's divisor, the mean of ones over their sum undoes it.
    ones = s.tape.filled(s.tape.ints([1, 1]).join(windows.image), 1, s.x.value)
    shares = s.g * (
        ones.op("AveragePool", **s.attributes()) / windows.convolved(ones, box).op("Max", 1)
    )
    planes = s.sizes().pick([0]) * s.sizes().pick([1])
    return windows.spread(shares.reshaped(planes.join([1], windows.positions)), box).reshaped(
        s.sizes()
    )


RULES: dict[str, GradientRule] = {
    "AveragePool": _average_pool,
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "MaxPool": _max_pool,
}
