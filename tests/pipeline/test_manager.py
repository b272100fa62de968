"""The records of the pass manager, blame, and the options and alternatives of passes."""

from __future__ import annotations

import itertools
import typing
from dataclasses import dataclass, field

import pytest
from helpers import parse

import graphpass
from graphpass.passes.simplify.cse import CommonSubexpressions
from graphpass.pipeline.options import options_of
from graphpass.pipeline.registry import PASSES

if typing.TYPE_CHECKING:
    from pathlib import Path

TWINS = parse("""g (float[n] x) => (float[n] y) {
    a = Tanh (x) b = Tanh (x) c = Identity (b) y = Mul (a, c) }""")


def records(**options):
    return [stage.record for stage in graphpass.dump(TWINS, **options)][1:]


def test_the_passes_within_simplify_have_records_that_add_up():
    (outer,) = records(passes="simplify")
    assert (outer.name, outer.nodes_before, outer.nodes_after) == ("simplify", 4, 2)
    changed = [(r.name, r.nodes_before, r.nodes_after) for r in outer.inner if r.counts]
    assert changed == [("identities", 4, 3), ("cse", 3, 2)]
    assert all(a.nodes_after == b.nodes_before for a, b in itertools.pairwise(outer.inner))
    assert sum(outer.counts.values()) == sum(sum(r.counts.values()) for r in outer.inner)
    assert [record.name for record in outer.inner].count("cse") == 2


def test_skip_and_options_reach_into_simplify():
    (outer,) = records(passes="simplify{compose=false}", skip="cse")
    assert outer.nodes_after == 3
    assert not {"cse", "compose"} & {record.name for record in outer.inner}
    assert records(passes="simplify", skip="simplify") == []


def test_blame_names_a_pass_within_simplify(monkeypatch):
    def miscompile(self, context):
        for node in context.model.graph:
            if node.op_type == "Mul":
                node.op_type = "Add"
                context.count("mistakes")

    monkeypatch.setattr(CommonSubexpressions, "run", miscompile)
    with pytest.raises(graphpass.MismatchError, match="--skip cse") as caught:
        graphpass.optimize(TWINS, "out.onnx", target="portable", reproducer="reproducer")
    assert caught.value.culprit == "cse"


def test_a_crash_within_simplify_names_the_pass(monkeypatch):
    monkeypatch.setattr(CommonSubexpressions, "run", lambda self, context: 1 / 0)
    with pytest.raises(graphpass.InternalError, match="--skip cse"):
        records(passes="simplify")


def test_options_are_the_fields_of_plain_types():
    @dataclass
    class Base:
        inherited: typing.Annotated[int, "a note"] = 0

    @dataclass
    class Custom(Base):
        maybe: float | None = None
        sizes: list[int] = field(default_factory=list)
        unresolved: Path | None = None
        partly_resolved: str | Path = "here"
        _private: int = 0

    types = {name: option.type for name, option in options_of(Custom).items()}
    assert types == {"inherited": int, "maybe": float, "partly_resolved": str}


def test_which_passes_can_be_tuned():
    passes = {name: kind() for name, kind in PASSES.items() if hasattr(kind, "alternatives")}
    optional = {name for name, action in passes.items() if None in action.alternatives()}
    assert optional >= {"batchmm", "attention", "pack-matmul", "pack-conv", "fuse"}
    convs = [other for other in passes["pack-conv"].alternatives() if other]
    assert {other.winograd for other in convs} == {None}  # It would change the results.
    assert {other.images for other in convs} == {None, True, False}
