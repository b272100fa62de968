"""A region's kernel is a list of stages, each of which gives one channels-last image."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from graphpass.backends.cpu.families.windows import HeightWidth, Window
from graphpass.backends.cpu.family import Structs
from graphpass.backends.cpu.formats import ProductFormat
from graphpass.backends.cpu.layouts import Layout
from graphpass.kernels.anchor import Anchor
from graphpass.kernels.loop import Kernel, Output
from graphpass.kernels.types import FLOAT, element_type
from graphpass.shapes.fact import Fact


class Kind(enum.Enum):
    IMPORT = enum.auto()
    EXPORT = enum.auto()
    SLICE = enum.auto()
    CONCAT = enum.auto()
    DENSE = enum.auto()
    DEPTHWISE = enum.auto()
    TRANSPOSED = enum.auto()
    MAX_POOL = enum.auto()
    AVERAGE_POOL = enum.auto()
    GLOBAL_AVERAGE = enum.auto()
    NEAREST = enum.auto()
    LINEAR = enum.auto()
    MAP = enum.auto()


class Divisor(enum.Enum):
    """What an average counts, of a window that reaches beyond the image."""

    IMAGE_ONLY = enum.auto()
    WITH_PADDING = enum.auto()
    WHOLE_WINDOW = enum.auto()


class Coordinates(enum.Enum):
    """How a linear resize places its result on its source."""

    ASYMMETRIC = enum.auto()
    HALF_PIXEL = enum.auto()
    ALIGN_CORNERS = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A stage mirrors `gp_stage` in `csrc/region/region.h`, which explains the fields."""

    kind: Kind
    channels: int
    inputs: tuple[int, ...] = ()
    host: int = 0
    host_channel: int = 0
    position: int = 0
    rank: int = 0
    channels_last: bool = False
    first_channel: int = 0
    window: Window | None = None
    divisor: Divisor | None = None
    operands: tuple[int, ...] = ()
    groups: int = 0
    bounds: tuple[float, float] | None = None
    format: ProductFormat | None = None
    use_winograd: bool = False
    largest_weight: float = 0.0
    scales: HeightWidth | None = None
    coordinates: Coordinates | None = None
    formula: Kernel | None = None
    reduces: bool = False

    def members(self) -> dict[str, object]:
        """Return those of the C struct that are not zero. A format of None is float32's."""
        members = vars(self) | {"inputs": list(self.inputs), "operands": list(self.operands)}
        return {name: member for name, member in members.items() if member or name == "format"}


@dataclass(frozen=True, kw_only=True)
class Region(Anchor):
    family = "region"
    takes_epilogue = False

    stages: tuple[Stage, ...]
    layouts: tuple[Layout, ...]
    """The layouts of the weights, in the order of the stages."""

    @property
    def variant(self) -> str:
        return "winograd" if any(stage.use_winograd for stage in self.stages) else "direct"

    def parameters(self) -> dict[str, object]:
        return {"stages": Structs("gp_stage", [stage.members() for stage in self.stages])}

    def constants(self) -> dict[str, int]:
        return {name: n for layout in self.layouts for name, n in layout.constants().items()}

    def inner_kernels(self) -> list[Kernel]:
        return [stage.formula for stage in self.stages if stage.formula is not None]

    def with_inner_kernels(self, change: Callable[[Kernel], Kernel]) -> Region:
        stages = (replace(s, formula=change(s.formula)) if s.formula else s for s in self.stages)
        return replace(self, stages=tuple(stages))

    def lower(self, body: ir.Graph, facts: Mapping[ir.Value, Fact]) -> Kernel:
        outputs = (Output(FLOAT, stores=()),) * len(body.outputs)
        inputs = tuple(element_type(facts[value].dtype) for value in body.inputs)
        return Kernel(inputs, (), outputs, anchor=self)

    def __str__(self) -> str:
        counts = Counter(stage.kind.name.lower() for stage in self.stages)
        counts.update(stage.format.name for stage in self.stages if stage.format)
        listed = ", ".join(f"{kind}={count}" for kind, count in counts.items())
        return f"{self.family}/{self.variant} ({listed})"
