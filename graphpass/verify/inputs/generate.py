"""Searching for inputs on which a model runs, and on which its outputs tell something."""

from __future__ import annotations

import contextlib
import itertools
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
from graphpass.graph.dataflow import size_sources, varying_values
from graphpass.graph.walk import all_nodes, defined_values, is_used, nested_graphs
from graphpass.runtime.setup import Feed
from graphpass.shapes.dims import static_size
from graphpass.verify.feeds import required_inputs
from graphpass.verify.inputs import kinds, plans
from graphpass.verify.inputs.goals import Goal, SizeGoals
from graphpass.verify.inputs.infer import describe_inputs
from graphpass.verify.inputs.plans import CasePlan
from graphpass.verify.inputs.readers import threshold_scales
from graphpass.verify.inputs.sizes import STRIDE, Role, Sizer, Sizes, Sizing
from graphpass.verify.inputs.styles import Spread, Style

_RANKS = (2, 4, 3, 1, 0, 5)
"""These are tried for inputs that declare no shape."""

# The effort is counted in bytes of weights and inner values, so no verdict depends on a timing.
_EXPLORING_BYTES = 2**28
_LARGE_BYTES = 2**31
_BYTES_PER_NODE = 2**13
_MIN_EXPLORING_CASES = 3
_RESCUING_STYLES = 4
_MAX_TRIALS = 8
"""Sizes for one role, or inputs with a default, are tried one by one this often."""
_STEERING = (kinds.Mask, kinds.Choice, kinds.Length)

_MAX_CHOSEN_VALUE_BYTES = 2**29
"""Sizes that make one value larger are passed over, unless the model allows no others."""


class Runner(Protocol):
    def __call__(self, feed: Feed, *, is_bounded: bool) -> Feed: ...


Outcome = tuple[Feed, Feed]
"""Inputs, and the model's results on them."""


class Generator:
    """`basic` finds sizes that work, and has to come first."""

    def __init__(self, models: Sequence[ir.Model], run: Runner, seed: int) -> None:
        """The inputs are for the first model. The others contribute thresholds and limits."""
        self._models, self._model, self._run = models, models[0], run
        self._random = np.random.default_rng(seed)
        self._working: list[Sizes] = []
        self._reached = dict.fromkeys(Role, 0)
        self._resort: Style | None = None
        """The style that the model needed, if it did not run on plain values."""
        self._errors: list[RunError] = []
        self.out_of_reach: list[int] = []
        """Size limits that only some of the models have, and that cost too much to pass."""
        self._take_rank(_RANKS[0])

    def basic(self) -> Iterator[Outcome]:
        """Raises `RunError` if the model runs on none of them."""
        has_branches = any(node.op_type == "If" for node in all_nodes(self._model))
        is_unranked = any(value.shape is None for value in required_inputs(self._model))
        with self._until_hopeless():
            for rank in _RANKS if is_unranked else _RANKS[:1]:
                if rank != _RANKS[0]:
                    self._take_rank(rank)
                planned = plans.basic(Role.PAST in self._sizer.roles, has_branches)
                if not self._required:
                    planned = planned[:1]
                yield from filter(None, map(self._basic_case, planned))
                if self._working:
                    break
        if not self._working:
            raise self._errors[0]

    def to_time(self) -> list[Outcome]:
        """Return a small case, and a large one if the model has a dynamic dim."""
        typical = next(self.basic())
        effort, has_cache = self._variable_effort(self._working[0]), Role.PAST in self._sizer.roles
        has_mask = any(isinstance(spec.kind, kinds.Mask) for spec in self._required)
        with self._until_hopeless():
            # Where a larger case might take minutes, the typical one serves as the large one.
            for plan in plans.large(has_cache, has_mask) if self._is_cost_known else [plans.SHORT]:
                sizes = next(self._sizer.choices(plan.sizing))
                own = self._variable_effort(sizes)
                is_worth_it = effort < own <= _LARGE_BYTES if self._is_cost_known else own < effort
                if is_worth_it and (other := self._attempt(sizes, self._accepted(plan.style))):
                    return [typical, other] if own > effort else [other, typical]
        return [typical]

    def exploring(self, max_scale: float) -> Iterator[Outcome]:
        """Yield cases with other values, as many as the model's size allows, and then the rest."""
        with self._until_hopeless():
            if self._required:
                yield from filter(None, map(self._further_case, self._value_plans(max_scale)))
            if any(spec.may_be_padded for spec in self._required):
                yield from filter(None, map(self._further_case, plans.padded()))
            yield from filter(None, [self._reversed()])
            yield from self.past_limits()
            yield from self.overriding()

    def searching(self, is_bold: bool) -> Iterator[Outcome]:
        """Yield cases of many kinds, for a caller that keeps only those that show something new."""
        with self._until_hopeless():
            for plan in plans.searching() if self._required else ():
                style = replace(plan.style, is_bold=is_bold)
                if (outcome := self._further_case(replace(plan, style=style))) is not None:
                    yield outcome

    def overriding(self) -> Iterator[Outcome]:
        """Feed the inputs that have a default: all at once, or else those that the model lets."""

        def feeding(group: Sequence[kinds.InputSpec]) -> list[Outcome]:
            planned = [CasePlan(self._working[0].sizing, Style(Spread.TYPICAL, option=0))]
            if any(isinstance(spec.kind, kinds.Choice) for spec in group):
                planned.append(CasePlan(self._working[0].sizing, Style(Spread.TYPICAL, option=1)))
            if any(isinstance(spec.kind, kinds.Mask | kinds.Length) for spec in group):
                planned += plans.padded()
            names = frozenset(spec.name for spec in group)
            fed = (replace(plan, style=replace(plan.style, overridden=names)) for plan in planned)
            return list(filter(None, map(self._further_case, fed))) if group else []

        with self._until_hopeless():
            yield from (outcomes := feeding(self._optional))
            if outcomes:
                return
            weights = [spec for spec in self._optional if spec.is_weight]
            steering = [spec for spec in self._optional if isinstance(spec.kind, _STEERING)]
            others = [spec for spec in self._optional if spec not in (*weights, *steering)]
            yield from feeding(weights)
            for spec in (*steering, *others[:_MAX_TRIALS]):
                yield from feeding([spec])

    def _reversed(self) -> Outcome | None:
        plan = plans.REVERSED
        sizes = next(self._sizer.choices(plan.sizing))
        usual = next(self._sizer.choices(replace(plan.sizing, is_reversed=False)))
        if sizes.shapes == usual.shapes or not self._fits(sizes, _LARGE_BYTES // 4):
            return None
        return self._attempt(sizes, self._accepted(plan.style))

    def _value_plans(self, max_scale: float) -> list[CasePlan]:
        has_thresholds = any(spec.numbers and spec.numbers.thresholds for spec in self._required)
        count = _EXPLORING_BYTES // self._effort(self._fallback_sizes())
        if any(spec.is_data for spec in self._required):
            count = max(count, _MIN_EXPLORING_CASES)
        return plans.exploring(has_thresholds, threshold_scales(self._models), max_scale)[:count]

    def past_limits(self, only_unshared: bool = False) -> Iterator[Outcome]:
        """For each role, go past the largest limit that the model and its cost allow."""
        base = min(self._working, key=self._effort).sizing
        limits = SizeGoals(self._models, self._sizer, base)
        self.out_of_reach += limits.on_data
        for role in (role for role in self._sizer.roles if role != Role.TOTAL):
            if role in (Role.LENGTH, Role.PAST) and not only_unshared:
                yield from filter(None, [self._longest(role, base, limits.tables(role))])
            goals = [g for g in limits.of(role) if not (only_unshared and g.is_shared)]
            refusals = 0
            for goal in (goal for goal in goals if not goal.is_exact):
                if goal.size <= self._reached[role] or (goal.is_shared and refusals > _MAX_TRIALS):
                    continue
                errors = len(self._errors)
                yield from filter(None, [self._towards(goal, role, base)])
                refusals += len(self._errors) > errors
            exact = sorted((goal for goal in goals if goal.is_exact), key=lambda g: g.is_shared)
            for goal in exact[:_MAX_TRIALS]:
                yield from filter(None, [self._towards(goal, role, base)])

    def _longest(self, role: Role, base: Sizing, tables: list[int]) -> Outcome | None:
        """A limit may hide in a quotient, a logarithm or a short float, so one case is long."""
        if not self._is_cost_known:
            return None
        budget = min(max(_EXPLORING_BYTES // 16, 4 * self._fixed_effort), _LARGE_BYTES // 4)
        # Positions may start at 2 in their table.
        ends = [size - offset for size in tables[:1] for offset in (0, 2)]
        for size in (*ends, *(n for n in plans.LONG if n < min(tables, default=math.inf))):
            sizes = next(self._sizer.choices(base.with_size(role, size)))
            is_worth_it = size > self._reached[role] and self._fits(sizes, budget)
            if is_worth_it and (outcome := self._attempt(sizes, self._accepted(plans.TYPICAL))):
                return outcome
        return None

    @cached_property
    def _is_cost_known(self) -> bool:
        """Whether no computed float sets a size, as the durations of a speech model do."""
        deciding = size_sources(self._model) & varying_values(self._model.graph)
        dtypes = (self._sizer.facts[value].dtype for value in deciding)
        return not any(dtype is not None and dtype.is_floating_point() for dtype in dtypes)

    def _towards(self, goal: Goal, role: Role, base: Sizing) -> Outcome | None:
        # Some way past a window, more of the results depend on it.
        ample = goal.size + goal.size // 8
        if role == Role.SPATIAL:
            ample += -ample % STRIDE
        budget = _LARGE_BYTES // 4 if goal.is_shared else 2 * _LARGE_BYTES
        for size in [goal.size] if goal.is_exact else dict.fromkeys([ample, goal.size]):
            is_affordable = False
            for sizes in self._sizer.choices(base.with_size(role, size)):
                if sizes.by_role[role] >= goal.size and self._fits(sizes, budget):
                    is_affordable = True
                    if (outcome := self._attempt(sizes, self._accepted(plans.TYPICAL))) is not None:
                        return outcome
        if not (is_affordable or goal.is_shared or goal.is_exact or goal.is_offset):
            self.out_of_reach.append(goal.bound)
        return None

    def _take_rank(self, rank: int) -> None:
        self._sizer = Sizer(self._model, rank)
        specs = describe_inputs(self._models, self._sizer.facts)
        self._required = [spec for spec in specs if not spec.value.is_initializer()]
        self._optional = [s for s in specs if s.value.is_initializer() and is_used(s.value)]

    @property
    def data_with_defaults(self) -> list[str]:
        """The inputs with a default whose other values count. A shape may allow for only one."""
        return [s.name for s in self._optional if s.is_weight or isinstance(s.kind, _STEERING)]

    @contextlib.contextmanager
    def _until_hopeless(self) -> Iterator[None]:
        try:
            yield
        except (LoadError, TooMuchWorkError) as error:
            self._errors.append(error)

    def _basic_case(self, plan: CasePlan) -> Outcome | None:
        """Small sizes come before large ones, and plain values before the last resorts."""
        styles = [self._accepted(plan.style)]
        if not self._working:
            rescuing = [other.style for other in plans.searching()[:_RESCUING_STYLES]]
            styles += [*plans.LAST_RESORTS, *rescuing]
        for sizings in (plan.small_sizings(), plan.large_sizings()):
            copies = itertools.tee(self._choices(sizings), len(styles))
            for style, choices in zip(styles, copies, strict=True):
                for sizes in choices:
                    if outcome := self._attempt(sizes, style):
                        self._working.append(sizes)
                        self._resort = None if style == plan.style else style
                        return outcome
        return None

    def _accepted(self, style: Style) -> Style:
        """Give a style the values that the model needed, if it did not run on plain ones."""
        if self._resort is None:
            return style
        return replace(self._resort, padding=style.padding, option=style.option)

    def _further_case(self, plan: CasePlan) -> Outcome | None:
        fallback, style = self._fallback_sizes(), plan.style
        own = next(self._sizer.choices(plan.sizing))
        # A padded batch needs several rows, and enough tokens for a model to pack them.
        allowed = self._effort(fallback) * (4 if style.spread == Spread.MASKS else 1)
        is_cheap = self._effort(own) <= max(allowed, _EXPLORING_BYTES // 32)
        outcome = self._attempt(own, style) if is_cheap else None
        if outcome is None and self._resort and self._resort.spread == Spread.ZEROS:
            style = replace(style, spread=Spread.ZEROS)
        return outcome or self._attempt(fallback, style)

    def _fallback_sizes(self) -> Sizes:
        """Return the cheaper of the first two that work, unless only the other has a row to pad."""
        return min(self._working[:2], key=lambda sizes: (sizes.tokens == 1, self._effort(sizes)))

    def _choices(self, sizings: Iterable[Sizing]) -> Iterator[Sizes]:
        """Yield distinct sizes, which are solved for only when they are wanted."""
        found = []
        for sizes in (sizes for sizing in sizings for sizes in self._sizer.choices(sizing)):
            if sizes.shapes not in found:
                found.append(sizes.shapes)
                yield sizes

    def _attempt(self, sizes: Sizes, style: Style) -> Outcome | None:
        fed = [*self._required, *(spec for spec in self._optional if spec.name in style.overridden)]
        try:
            self._require_room(sizes)
            feed = {spec.name: spec.sample(sizes, style, self._random) for spec in fed}
            results = self._run(feed, is_bounded=True)
        except (LoadError, TooMuchWorkError):
            raise
        except RunError as error:
            self._errors.append(error)
            return None
        for role, size in sizes.by_role.items():
            self._reached[role] = max(self._reached[role], size)
        return feed, results

    def _fits(self, sizes: Sizes, budget: int) -> bool:
        largest = max(self._sizer.bytes_of_values(sizes).values(), default=0)
        is_small = largest <= _MAX_CHOSEN_VALUE_BYTES and _can_be_generated(sizes)
        return is_small and self._variable_effort(sizes) <= budget

    def _require_room(self, sizes: Sizes) -> None:
        if not _can_be_generated(sizes):
            raise RunError("its inputs are too large to generate")
        for value, size in self._sizer.bytes_of_values(sizes).items():
            is_static = static_size(self._sizer.facts[value].shape) is not None
            if is_static and size > limits.MAX_GENERATED_VALUE_BYTES:
                raise TooMuchWorkError(f"its value {value.name!r} takes {size:,} bytes")
            if not is_static and size > _MAX_CHOSEN_VALUE_BYTES and self._errors:
                raise RunError(f"its value {value.name!r} would take {size:,} bytes")

    def _effort(self, sizes: Sizes) -> int:
        return self._fixed_effort + self._variable_effort(sizes)

    def _variable_effort(self, sizes: Sizes) -> int:
        inputs = sum(4 * math.prod(shape) for shape in sizes.shapes.values())
        return inputs + sum(self._sizer.bytes_of_values(sizes).values())

    @cached_property
    def _fixed_effort(self) -> int:
        graphs = list(nested_graphs(self._model.graph))
        weights = (constant_tensor(value) for graph in graphs for value in defined_values(graph))
        stored = sum(tensor.nbytes for tensor in weights if tensor is not None)
        return stored + _BYTES_PER_NODE * (1 + sum(map(len, graphs)))


def _can_be_generated(sizes: Sizes) -> bool:
    return all(math.prod(s) <= limits.MAX_GENERATED_ELEMENTS for s in sizes.shapes.values())


def why_no_inputs(label: str, error: RunError, provider: str) -> str:
    """Explain the error that `Generator.basic` raised, with the way out."""
    if not isinstance(error, LoadError):
        problem = f"{label} does not run on any generated input: {error}"
        return f"{problem}. Give it inputs with --inputs"
    problem = f"onnxruntime cannot load {label} on the {provider.upper()} provider: {error}"
    lacks_kernel = provider == "cpu" and "Could not find an implementation" in str(error)
    return f"{problem}. If CUDA has that op, use --provider cuda" if lacks_kernel else problem
