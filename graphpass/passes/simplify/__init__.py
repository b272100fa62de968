"""The passes that make a graph smaller, and `simplify`, which runs them to a fixed point."""

from __future__ import annotations

from dataclasses import dataclass

from graphpass.passes.base import FixedPoint, Pass, option
from graphpass.passes.simplify.affine import Affine
from graphpass.passes.simplify.chains import Chains
from graphpass.passes.simplify.compose import Compose
from graphpass.passes.simplify.cse import CommonSubexpressions
from graphpass.passes.simplify.dce import DeadCode
from graphpass.passes.simplify.fold import DEFAULT_MAX_GROWTH, Fold
from graphpass.passes.simplify.identities import Identities
from graphpass.passes.simplify.shape_fold import ShapeFold
from graphpass.passes.simplify.tie import Tie


@dataclass(frozen=True)
class Simplify(FixedPoint):
    """Run identities, cse, fold, shape-fold, chains, compose, affine, tie and dce until done."""

    max_growth: int = option(DEFAULT_MAX_GROWTH, "bytes by which folding may enlarge the model")
    compose: bool = option(True, "whether to run compose")

    def members(self) -> list[Pass]:
        first = [Identities(), CommonSubexpressions(), Fold(self.max_growth), ShapeFold(), Chains()]
        composing = [Compose()] if self.compose else []
        return [*first, *composing, Affine(), Tie(), DeadCode()]
