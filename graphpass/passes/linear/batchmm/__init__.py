"""One large matmul can be faster than several small ones. The policy says when."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from graphpass.passes.base import Context, Pass, option
from graphpass.passes.linear.batchmm.operands import Joiner
from graphpass.passes.linear.batchmm.policy import Policy
from graphpass.passes.linear.batchmm.selected import batch_selected_rows
from graphpass.passes.linear.batchmm.side import batch_sides
from graphpass.passes.linear.batchmm.tree import reduce_trees


@dataclass(frozen=True)
class BatchMM(Pass):
    """Turn matmuls that are summed, or that share an operand, into one.

    Before:  p = MatMul(x, u); q = MatMul(x, v)
    After:   m = MatMul(x, [u v]); p, q = Split(m)
    """

    min_side: int | None = option(
        None, "always batch when at least this many matmuls share an operand"
    )
    min_tree: int | None = option(None, "always join a sum of at least this many matmuls")

    def alternatives(self) -> list[Self | None]:
        return [replace(self, min_side=2, min_tree=2), None]

    def run(self, context: Context) -> None:
        policy = Policy(context.facts, self.min_side, self.min_tree, context.remark)
        for scope in context.scopes():
            joiner = Joiner(context.facts)
            context.count("matmuls summed in one", reduce_trees(scope, joiner, policy))
            batched = batch_selected_rows(scope, context.facts, policy)
            context.count("matmuls batched", batched + batch_sides(scope, joiner, policy))
