"""Searching for inputs on which a model runs, and on which its outputs tell something."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import numpy as np
import onnx_ir as ir

from graphpass import limits
from graphpass.errors import LoadError, RunError, TooMuchWorkError
from graphpass.graph.constants import constant_tensor
from graphpass.graph.walk import all_nodes, defined_values, nested_graphs
from graphpass.runtime.setup import Feed
from graphpass.verify.compare.evidence import Evidence
from graphpass.verify.feeds import required_inputs
from graphpass.verify.inputs import plans
from graphpass.verify.inputs.branches import Branches
from graphpass.verify.inputs.plans import CasePlan
from graphpass.verify.inputs.sizes import Sizer, Sizes, Sizing
from graphpass.verify.inputs.thresholds import longest_limit, threshold_scales
from graphpass.verify.inputs.values import Spread, Style, Values

_RANKS = (2, 4, 3, 1, 0, 5)
"""These are tried for inputs that declare no shape."""

# The effort is counted in bytes of weights and inner values, so no verdict depends on a timing.
_EXPLORING_BYTES = 2**28
_BYTES_PER_NODE = 2**13
_MIN_EXPLORING_CASES = 3
_RESCUING_STYLES = 4
_MAX_CHOSEN_VALUE_BYTES = 2**29
"""Sizes that make one value larger are passed over, unless the model allows no others."""


class Runner(Protocol):
    def __call__(self, feed: Feed, *, is_bounded: bool) -> Feed: ...


Outcome = tuple[Feed, Feed]
"""Inputs, and the model's results on them."""


class Generator:
    """`basic` finds sizes that work, and has to come first."""

    def __init__(self, models: Sequence[ir.Model], run: Runner, seed: int) -> None:
        """The inputs are for the first model. The others contribute their thresholds."""
        self._models, self._model, self._run = models, models[0], run
        self._inputs = required_inputs(self._model)
        self._random = np.random.default_rng(seed)
        self._working: list[Sizes] = []
        self._resort: Style | None = None
        """The style that the model needed, if it did not run on plain values."""
        self._errors: list[RunError] = []
        self._take_rank(_RANKS[0])

    def basic(self) -> Iterator[Outcome]:
        """Raises `RunError` if the model runs on none of them."""
        has_branches = any(node.op_type == "If" for node in all_nodes(self._model))
        planned = plans.basic(self._sizer.has_cache, has_branches)
        if not self._model.graph.inputs:
            planned = planned[:1]
        with self._until_hopeless():
            for rank in _RANKS if any(v.shape is None for v in self._inputs) else _RANKS[:1]:
                if rank != _RANKS[0]:
                    self._take_rank(rank)
                yield from filter(None, map(self._basic_case, planned))
                if self._working:
                    break
        if not self._working:
            raise self._errors[0]

    def exploring(self, max_scale: float) -> Iterator[Outcome]:
        if not self._inputs:
            return
        scales = threshold_scales(self._models)
        planned = plans.exploring(self._values.have_thresholds, scales, max_scale)
        planned += plans.past_limit(longest_limit(self._models))
        count = _EXPLORING_BYTES // self._effort(self._fallback_sizes())
        if self._values.can_vary:
            count = max(count, _MIN_EXPLORING_CASES)
        with self._until_hopeless():
            yield from filter(None, map(self._further_case, planned[:count]))

    def searching(self, evidence: Evidence, branches: Branches | None) -> Iterator[Outcome]:
        """Cases that take a new branch or add evidence, for as long as either is lacking."""
        with self._until_hopeless():
            for plan in plans.searching():
                if not self._inputs or not (evidence.lacking() or (branches and branches.untaken)):
                    return
                if not evidence.lacking():
                    plan = replace(plan, style=replace(plan.style, is_bold=False))
                if (outcome := self._further_case(plan)) is not None:
                    is_new_branch = branches is not None and branches.take(outcome[0])
                    if evidence.add(outcome[1]) or is_new_branch:
                        yield outcome

    def _take_rank(self, rank: int) -> None:
        self._sizer = Sizer(self._model, self._inputs, rank)
        self._values = Values(self._models, self._sizer.facts, self._random)

    @contextlib.contextmanager
    def _until_hopeless(self) -> Iterator[None]:
        try:
            yield
        except (LoadError, TooMuchWorkError) as error:
            self._errors.append(error)

    def _basic_case(self, plan: CasePlan) -> Outcome | None:
        """Small sizes come before large ones, and plain values before the last resorts."""
        styles = [self._resort or plan.style]
        if not self._working:
            rescuing = [other.style for other in plans.searching()[:_RESCUING_STYLES]]
            styles += [*plans.LAST_RESORTS, *rescuing]
        small, large = self._choices(plan.small_sizings()), self._choices(plan.large_sizings())
        attempts = [(style, sizes) for sizes in (small, large) for style in styles]
        for style, choices in attempts:
            for sizes in choices:
                if outcome := self._attempt(sizes, replace(style, turn=plan.style.turn)):
                    self._working.append(sizes)
                    self._resort = None if style == plan.style else style
                    return outcome
        return None

    def _further_case(self, plan: CasePlan) -> Outcome | None:
        fallback, style = self._fallback_sizes(), plan.style
        own = next(self._sizer.choices(plan.sizing))
        is_cheap = self._effort(own) <= max(self._effort(fallback), _EXPLORING_BYTES // 32)
        outcome = self._attempt(own, style) if is_cheap else None
        if outcome is None and self._resort and self._resort.spread == Spread.ZEROS:
            style = replace(style, spread=Spread.ZEROS)
        return outcome or self._attempt(fallback, style)

    def _fallback_sizes(self) -> Sizes:
        return min(self._working[:2], key=self._effort)

    def _choices(self, sizings: Iterable[Sizing]) -> _Choices:
        return _Choices(sizes for sizing in sizings for sizes in self._sizer.choices(sizing))

    def _attempt(self, sizes: Sizes, style: Style) -> Outcome | None:
        try:
            self._require_room(sizes)
            feed = self._values.feed(sizes, style)
            return feed, self._run(feed, is_bounded=True)
        except (LoadError, TooMuchWorkError):
            raise
        except RunError as error:
            self._errors.append(error)
            return None

    def _require_room(self, sizes: Sizes) -> None:
        if any(math.prod(s) > limits.MAX_GENERATED_ELEMENTS for s in sizes.shapes.values()):
            raise RunError("its inputs are too large to generate")
        for value, size in self._sizer.bytes_of_values(sizes).items():
            is_static = all(isinstance(dim, int) for dim in self._sizer.facts[value].shape or ())
            if is_static and size > limits.MAX_GENERATED_VALUE_BYTES:
                raise TooMuchWorkError(f"its value {value.name!r} takes {size:,} bytes")
            if not is_static and size > _MAX_CHOSEN_VALUE_BYTES and self._errors:
                raise RunError(f"its value {value.name!r} would take {size:,} bytes")

    def _effort(self, sizes: Sizes) -> int:
        inputs = sum(4 * math.prod(shape) for shape in sizes.shapes.values())
        return self._fixed_effort + inputs + sum(self._sizer.bytes_of_values(sizes).values())

    @cached_property
    def _fixed_effort(self) -> int:
        graphs = list(nested_graphs(self._model.graph))
        weights = (constant_tensor(value) for graph in graphs for value in defined_values(graph))
        stored = sum(tensor.nbytes for tensor in weights if tensor is not None)
        return stored + _BYTES_PER_NODE * (1 + sum(map(len, graphs)))


class _Choices:
    """Distinct sizes, which are solved for when they are first wanted and then remembered."""

    def __init__(self, pending: Iterator[Sizes]) -> None:
        self._pending, self._found = pending, list[Sizes]()

    def __iter__(self) -> Iterator[Sizes]:
        yield from list(self._found)
        for sizes in self._pending:
            if all(sizes.shapes != found.shapes for found in self._found):
                self._found.append(sizes)
                yield sizes


def why_no_inputs(label: str, error: RunError, provider: str) -> str:
    """Explain the error that `Generator.basic` raised, with the way out."""
    if not isinstance(error, LoadError):
        problem = f"{label} does not run on any generated input: {error}"
        return f"{problem}. Give it inputs with --inputs"
    problem = f"onnxruntime cannot load {label} on the {provider.upper()} provider: {error}"
    lacks_kernel = provider == "cpu" and "Could not find an implementation" in str(error)
    return f"{problem}. If CUDA has that op, use --provider cuda" if lacks_kernel else problem
