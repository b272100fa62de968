"""The passes, by the names that a pipeline calls them."""

from __future__ import annotations

from graphpass.backends.cpu.families.attention import FuseAttention
from graphpass.backends.cpu.families.conv import PackConv
from graphpass.backends.cpu.families.matmul import PackMatMul
from graphpass.backends.cpu.ort.steer import Steer
from graphpass.passes.affine import Affine
from graphpass.passes.base import Pass
from graphpass.passes.batchmm import BatchMM
from graphpass.passes.chains import Chains
from graphpass.passes.compose import Compose
from graphpass.passes.convert_opset import ConvertOpset
from graphpass.passes.cse import CommonSubexpressions
from graphpass.passes.cut_regions import CutRegions
from graphpass.passes.dce import DeadCode
from graphpass.passes.decompose import Decompose
from graphpass.passes.differentiate import Differentiate
from graphpass.passes.fold import Fold
from graphpass.passes.fusion.fuse import Fuse
from graphpass.passes.fusion.insert_expands import InsertExpands
from graphpass.passes.fusion.lower import Lower
from graphpass.passes.hoist import Hoist
from graphpass.passes.identities import Identities
from graphpass.passes.inline import Inline
from graphpass.passes.inline_regions import InlineRegions
from graphpass.passes.recompose import Recompose
from graphpass.passes.shape_fold import ShapeFold
from graphpass.passes.shape_prop import ShapeProp
from graphpass.passes.simplify import Simplify
from graphpass.passes.tie import Tie

PASSES: dict[str, type[Pass]] = {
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
    "cut-regions": CutRegions,
    "differentiate": Differentiate,
    "inline-regions": InlineRegions,
    "decompose": Decompose,
    "hoist": Hoist,
    "batchmm": BatchMM,
    "attention": FuseAttention,
    "pack-matmul": PackMatMul,
    "pack-conv": PackConv,
    "recompose": Recompose,
    "steer": Steer,
    "fuse": Fuse,
    "insert-expands": InsertExpands,
    "lower": Lower,
}
