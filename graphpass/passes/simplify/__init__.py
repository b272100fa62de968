"""The simplify pass."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from graphpass.passes.base import Context, Pass, option
from graphpass.passes.simplify.affine import Affine
from graphpass.passes.simplify.chains import Chains
from graphpass.passes.simplify.compose import Compose
from graphpass.passes.simplify.cse import CommonSubexpressions
from graphpass.passes.simplify.dce import DeadCode
from graphpass.passes.simplify.fold import DEFAULT_MAX_GROWTH, Fold
from graphpass.passes.simplify.identities import Identities
from graphpass.passes.simplify.shape_fold import ShapeFold
from graphpass.passes.simplify.tie import Tie

_MAX_ROUNDS = 16


@dataclass(frozen=True)
class Simplify(Pass):
    """Run identities, cse, fold, shape-fold, chains, compose, affine, tie and dce until done."""

    max_growth: int = option(DEFAULT_MAX_GROWTH, "bytes by which folding may enlarge the model")
    compose: bool = option(True, "whether to run compose")
    _skipped: frozenset[type] = frozenset()

    def without(self, skipped: Iterable[type]) -> Simplify:
        return replace(self, _skipped=frozenset(skipped))

    def run(self, context: Context) -> None:
        rewrites = (ShapeFold(), Chains(), *[Compose()] * self.compose, Affine(), Tie())
        steps = (Identities(), CommonSubexpressions(), Fold(self.max_growth), *rewrites, DeadCode())
        for _ in range(_MAX_ROUNDS):
            before = context.counts.total()
            for step in steps:
                if type(step) not in self._skipped:
                    step.run(context)
            if context.counts.total() == before:
                return
            context.facts.refresh()
