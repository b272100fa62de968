"""The passes, by the names that a pipeline calls them."""

from __future__ import annotations

from graphpass.autodiff.cut_regions import CutRegions
from graphpass.autodiff.differentiate import Differentiate
from graphpass.autodiff.inline_regions import InlineRegions
from graphpass.backends.cpu.families.table import FAMILY_PASSES
from graphpass.backends.cpu.float16 import WidenFloat16
from graphpass.backends.cpu.ort.steer import Steer
from graphpass.backends.cpu.quantize import Quantize
from graphpass.backends.cpu.tables import RoundTables
from graphpass.passes.base import FixedPoint, Pass
from graphpass.passes.fusion.fuse import Fuse
from graphpass.passes.fusion.insert_expands import InsertExpands
from graphpass.passes.fusion.lower import Lower
from graphpass.passes.linear.batchmm import BatchMM
from graphpass.passes.linear.decompose import Decompose
from graphpass.passes.linear.hoist import Hoist
from graphpass.passes.linear.join_lookups import JoinLookups
from graphpass.passes.linear.move_transposes import MoveTransposes
from graphpass.passes.linear.recompose import Recompose
from graphpass.passes.separate_dims import SeparateDims
from graphpass.passes.simplify import Simplify
from graphpass.passes.simplify.affine import Affine
from graphpass.passes.simplify.chains import Chains
from graphpass.passes.simplify.compose import Compose
from graphpass.passes.simplify.convert_opset import ConvertOpset
from graphpass.passes.simplify.cse import CommonSubexpressions
from graphpass.passes.simplify.dce import DeadCode
from graphpass.passes.simplify.fold import Fold
from graphpass.passes.simplify.identities import Identities
from graphpass.passes.simplify.inline import Inline
from graphpass.passes.simplify.shape_fold import ShapeFold
from graphpass.passes.simplify.shape_prop import ShapeProp
from graphpass.passes.simplify.tie import Tie
from graphpass.passes.to_float16 import ToFloat16
from graphpass.passes.unread.padding import DropPadding
from graphpass.passes.unread.slices import MoveSlices

PASSES: dict[str, type[Pass | FixedPoint]] = {
    "convert-opset": ConvertOpset,
    "inline": Inline,
    "simplify": Simplify,
    "dce": DeadCode,
    "identities": Identities,
    "cse": CommonSubexpressions,
    "fold": Fold,
    "shape-fold": ShapeFold,
    "chains": Chains,
    "compose": Compose,
    "affine": Affine,
    "tie": Tie,
    "shape-prop": ShapeProp,
    "move-slices": MoveSlices,
    "drop-padding": DropPadding,
    "cut-regions": CutRegions,
    "differentiate": Differentiate,
    "inline-regions": InlineRegions,
    "widen-float16": WidenFloat16,
    "join-lookups": JoinLookups,
    "move-transposes": MoveTransposes,
    "narrow": Quantize,
    "round-tables": RoundTables,
    "float16": ToFloat16,
    "decompose": Decompose,
    "hoist": Hoist,
    "batchmm": BatchMM,
    **FAMILY_PASSES,
    "recompose": Recompose,
    "steer": Steer,
    "fuse": Fuse,
    "insert-expands": InsertExpands,
    "lower": Lower,
    "separate-dims": SeparateDims,
}
