"""A convolution can start a region. Other ops can join one if they read an image from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from graphpass.backends.cpu.families.region import layers
from graphpass.backends.cpu.families.region.stages import Coordinates, Divisor, Kind, Stage
from graphpass.backends.cpu.families.windows import Padding, window_of
from graphpass.backends.cpu.layouts import Layout
from graphpass.graph.constants import Array, constant_array, constant_tensor
from graphpass.graph.walk import operand, operands, optional_operand, sole_user
from graphpass.kernels.attributes import require_known_attributes
from graphpass.kernels.formulas import FORMULAS
from graphpass.kernels.rows import row_axes
from graphpass.kernels.support import embedded_constant, why_unsupported
from graphpass.kernels.types import UnsupportedError
from graphpass.ops import versions
from graphpass.ops.axes import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, permutation
from graphpass.ops.standard import attribute, constant_ints, from_first, produced_by, standard_op
from graphpass.passes.cuts import cut_of
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import padded

_MAX_SCALE = 64
_NEAREST_BY_DIVISION = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
    ("pytorch_half_pixel", "round_prefer_floor"),
    ("pytorch_half_pixel", "round_prefer_ceil"),
}
"""With a whole scale, each of these picks the pixel at the position divided by that scale."""
_COORDINATES = {
    "asymmetric": Coordinates.ASYMMETRIC,
    "half_pixel": Coordinates.HALF_PIXEL,
    "pytorch_half_pixel": Coordinates.HALF_PIXEL,
    "align_corners": Coordinates.ALIGN_CORNERS,
}


@dataclass(frozen=True)
class Image:
    """How ONNX lays out a value. One of a lower rank is broadcast."""

    channels: int
    channels_last: bool = False
    rank: int = 4

    @property
    def channel_axis(self) -> int:
        return 3 if self.channels_last else 1


@dataclass(frozen=True)
class Member:
    """What a node is in a region."""

    images: dict[int, Image]
    """The images that the node reads, by the position of the input."""
    stages: list[Stage]
    """There is one for each output, with no inputs yet. A Transpose needs none."""
    layout: Layout | None = None
    """The layout of the second input, which is the weights."""
    embedded: dict[int, Array | None] = field(default_factory=dict)
    """These constant inputs go into the body."""

    @property
    def source(self) -> Image:
        return next(iter(self.images.values()))

    @property
    def channels_last(self) -> bool:
        return self.source.channels_last


class Members:
    """The members among the nodes of a graph, which have to be considered in order."""

    def __init__(self, facts: Facts, opset: int, winograd: bool) -> None:
        self._facts, self._opset, self._winograd = facts, opset, winograd
        self._images: dict[ir.Value, Image] = {}
        self.found: dict[ir.Node, Member] = {}

    def consider(self, node: ir.Node) -> None:
        """Raise `UnsupportedError` for a node that reads an image and cannot be a member."""
        op_type = standard_op(node) or ""
        known = [self._images[value] for value in operands(node) if value in self._images]
        if op_type in ("Conv", "ConvTranspose"):
            member = self._convolution(node)
        elif not known:
            return
        elif op_type in FORMULAS or op_type in ("LayerNormalization", "RMSNormalization"):
            member = self._map(node, known[0])
        elif op_type == "Concat":
            member = self._concat(node, known[0])
        elif op_type in _RULES and node.inputs[0] in self._images:
            member = _RULES[op_type](self, node, known[0])
        else:
            raise UnsupportedError(f"the op {node.op_type}")
        require_known_attributes(node)
        self._admit(node, member)

    def _admit(self, node: ir.Node, member: Member) -> None:
        for index, image in member.images.items():
            if self._images.get(operand(node, index), image) != image:
                raise UnsupportedError("an operand whose channels are elsewhere, or are broadcast")
        self.found[node] = member
        source = member.source
        if not member.stages:
            self._images[node.outputs[0]] = Image(source.channels, not source.channels_last)
        for value, stage in zip(node.outputs, member.stages, strict=False):
            self._images[value] = Image(stage.channels, source.channels_last)

    def _convolution(self, node: ir.Node) -> Member:
        stage, layout, channels = layers.convolution(node, self._facts, self._winograd)
        source = operand(node, 0)
        turn = produced_by(source, "Transpose")
        # Models from TensorFlow start so, and the import is then a plain copy.
        is_free = turn is not None and source not in self._images and turn.graph is node.graph
        if turn and is_free and permutation(turn) == TO_CHANNELS_FIRST and sole_user(source):
            self._admit(turn, Member({0: Image(channels, channels_last=True)}, []))
        return Member({0: Image(channels)}, [stage], layout)

    def _product(self, node: ir.Node, source: Image) -> Member:
        stage, layout, depth = layers.product(node)
        return Member({0: Image(depth, channels_last=True)}, [stage], layout)

    def _transpose(self, node: ir.Node, source: Image) -> Member:
        if permutation(node) != (TO_CHANNELS_FIRST if source.channels_last else TO_CHANNELS_LAST):
            raise UnsupportedError("a Transpose that moves more than the channels")
        return Member({0: source}, [])

    def _map(self, node: ir.Node, source: Image) -> Member:
        facts = self._facts
        for value in (*operands(node), node.outputs[0]):
            if (dtype := facts[value].dtype) != ir.DataType.FLOAT:
                raise UnsupportedError(f"{node.op_type} on the type {dtype}")
        if (reason := why_unsupported(node, facts, self._opset)) is not None:
            raise UnsupportedError(f"this {node.op_type} ({reason})")
        reduces = node.op_type not in FORMULAS
        if reduces and (not source.channels_last or row_axes(node, 4, self._opset) != 1):
            raise UnsupportedError("a norm over more than the channels")
        embedded = {i: embedded_constant(node, i, facts) for i in range(len(node.inputs))}
        images = {
            index: self._like(value, source)
            for index, value in enumerate(node.inputs)
            if value is not None and embedded[index] is None
        }
        stage = Stage(kind=Kind.MAP, channels=source.channels, reduces=reduces)
        return Member(images, [stage], embedded=embedded)

    def _like(self, value: ir.Value, source: Image) -> Image:
        shape = self._facts[value].shape or ()
        if value in self._images:
            return source
        if len(shape) > 4 or padded(shape, 4)[source.channel_axis] != source.channels:
            raise UnsupportedError("an operand that is not known to have the same channels")
        return Image(source.channels, source.channels_last, len(shape))

    def _batch_norm(self, node: ir.Node, source: Image) -> Member:
        vectors = [constant_tensor(value) for value in node.inputs[1:]]
        is_plain = len(node.outputs) == 1 and not attribute(node, "training_mode", 0)
        if not is_plain or not all(
            v is not None and v.dtype == ir.DataType.FLOAT and v.shape == (source.channels,)
            for v in vectors
        ):
            raise UnsupportedError("a BatchNormalization that is not by constant vectors")
        vector = Image(source.channels, channels_last=True, rank=1)
        images = {0: Image(source.channels)} | dict.fromkeys(range(1, 5), vector)
        return Member(images, [Stage(kind=Kind.MAP, channels=source.channels)])

    def _concat(self, node: ir.Node, source: Image) -> Member:
        if from_first(attribute(node, "axis"), 4) != source.channel_axis:
            raise UnsupportedError("a Concat of anything but the channels")
        images = {}
        for index, value in enumerate(operands(node)):
            shape = self._facts[value].shape or ()
            channels = shape[source.channel_axis] if len(shape) == 4 else None
            if not isinstance(channels, int) or not channels:
                raise UnsupportedError("an operand whose channels are not known")
            images[index] = Image(channels, source.channels_last)
        total = sum(image.channels for image in images.values())
        return Member(images, [Stage(kind=Kind.CONCAT, channels=total)])

    def _pieces(self, node: ir.Node, source: Image) -> Member:
        stages = []
        for value in node.outputs:
            cut = cut_of(value, self._facts) if value.name else None
            if cut is None or cut.axis != source.channel_axis or not isinstance(cut.length, int):
                raise UnsupportedError(f"a {node.op_type} of anything but runs of channels")
            if not 0 < cut.length <= source.channels - cut.start:
                raise UnsupportedError("an empty piece")
            stages.append(Stage(kind=Kind.SLICE, channels=cut.length, first_channel=cut.start))
        return Member({0: source}, stages, embedded=_settings(node))

    def _pool(self, node: ir.Node, source: Image) -> Member:
        size = attribute(node, "kernel_shape", ())
        window = window_of(node, size)
        pads = zip(window.pads_before + window.pads_after, window.size * 2, strict=True)
        if len(size) != 2 or window.dilations != (1, 1) or any(pad >= k for pad, k in pads):
            raise UnsupportedError("a pool that is dilated, or has a window of padding alone")
        if len(node.outputs) > 1:
            raise UnsupportedError("a MaxPool that gives its indices")
        kind = Kind.MAX_POOL if node.op_type == "MaxPool" else Kind.AVERAGE_POOL
        divisor = Divisor.IMAGE_ONLY
        if attribute(node, "count_include_pad", 0):
            if window.rounds_up:  # the versions of onnxruntime differ in what they count
                raise UnsupportedError("a ceil_mode together with count_include_pad")
            clips = self._opset >= versions.AVERAGE_CLIPS and window.padding == Padding.EXPLICIT
            divisor = Divisor.WITH_PADDING if clips else Divisor.WHOLE_WINDOW
        stage = Stage(kind=kind, channels=source.channels, window=window, divisor=divisor)
        return Member({0: Image(source.channels)}, [stage])

    def _global_average(self, node: ir.Node, source: Image) -> Member:
        stage = Stage(kind=Kind.GLOBAL_AVERAGE, channels=source.channels)
        if node.op_type == "GlobalAveragePool":
            return Member({0: Image(source.channels)}, [stage])
        axes = sorted(from_first(axis, 4) for axis in constant_ints(node, "axes", 1) or ())
        spatial = [1, 2] if source.channels_last else [2, 3]
        if axes != spatial or not attribute(node, "keepdims", 1):
            raise UnsupportedError("a mean that drops its axes, or is not over the pixels")
        return Member({0: source}, [stage], embedded=_settings(node))

    def _resize(self, node: ir.Node, source: Image) -> Member:
        if self._opset < versions.RESIZE_WITH_ROI or "axes" in node.attributes:
            raise UnsupportedError(
                f"a Resize with axes, or before opset {versions.RESIZE_WITH_ROI}"
            )
        if attribute(node, "antialias", 0) or attribute(node, "exclude_outside", 0):
            raise UnsupportedError("a Resize with antialias or exclude_outside")
        mode = attribute(node, "mode", "nearest")
        placing = attribute(node, "coordinate_transformation_mode", "half_pixel")
        rounding = attribute(node, "nearest_mode", "round_prefer_floor")
        if mode == "nearest" and (placing, rounding) in _NEAREST_BY_DIVISION:
            kind, coordinates = Kind.NEAREST, None
        elif mode == "linear" and placing in _COORDINATES:
            kind, coordinates = Kind.LINEAR, _COORDINATES[placing]
        else:
            raise UnsupportedError(f"a Resize in the mode {mode}, with {placing} and {rounding}")
        stage = Stage(
            kind=kind, channels=source.channels, scales=self._scales(node), coordinates=coordinates
        )
        return Member({0: Image(source.channels)}, [stage], embedded=_settings(node))

    def _scales(self, resize: ir.Node) -> tuple[int, int]:
        given = constant_array(optional_operand(resize, 2))
        scales = [] if given is None else [float(scale) for scale in given.flat]
        sizes, shape = constant_ints(resize, "sizes", 3), self._facts[operand(resize, 0)].shape
        if sizes and attribute(resize, "keep_aspect_ratio_policy", "stretch") == "stretch":
            pairs = zip(sizes, shape or (), strict=False)
            scales = [size / dim for size, dim in pairs if isinstance(dim, int) and dim]
        is_whole = all(scale.is_integer() and 1 <= scale <= _MAX_SCALE for scale in scales)
        if len(scales) != 4 or scales[:2] != [1, 1] or scales[2:] == [1, 1] or not is_whole:
            raise UnsupportedError("a Resize that does not enlarge the image by whole factors")
        return int(scales[2]), int(scales[3])


_RULES: dict[str, Callable[[Members, ir.Node, Image], Member]] = {
    "AveragePool": Members._pool,
    "BatchNormalization": Members._batch_norm,
    "GlobalAveragePool": Members._global_average,
    "MatMul": Members._product,
    "MaxPool": Members._pool,
    "ReduceMean": Members._global_average,
    "Resize": Members._resize,
    "Slice": Members._pieces,
    "Split": Members._pieces,
    "Transpose": Members._transpose,
}


def _settings(node: ir.Node) -> dict[int, Array | None]:
    """Return the inputs after the first, which have to be constants."""
    given = {index: value for index, value in enumerate(node.inputs) if index and value}
    if any(constant_tensor(value) is None for value in given.values()):
        raise UnsupportedError("settings that are computed at run time")
    return {index: constant_array(value) for index, value in given.items()}
