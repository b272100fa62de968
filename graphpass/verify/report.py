"""What a check found."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from graphpass.errors import GraphpassError
from graphpass.graph.names import describe_place
from graphpass.verify.placement import Placement

_NAMED_OUTPUTS = 3


class Verdict(enum.StrEnum):
    MATCH = "match"
    MISMATCH = "mismatch"
    INCONCLUSIVE = "inconclusive"
    """Agreement would mean nothing: the outputs are too noisy, or tell nothing."""
    UNCHECKED = "unchecked"
    """The reference ran on no input, or the model's kernel library could not be run."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One output or inner value, against the reference. Figures cover the finite elements."""

    name: str
    verdict: Verdict
    problem: str | None = None
    """What differs besides the numbers: the type, the shape, or where NaN and Inf are."""
    misplaced: int = 0
    """How many elements are NaN or infinite in one result and not the same in the other."""
    max_abs: float = 0.0
    max_rel: float = 0.0
    """The largest error over the size of the expected element plus the typical size there."""
    share_off: float = 0.0
    cosine: float = 1.0
    tolerance: float | None = None
    """The largest `max_rel` that passes. None if the user's `rtol` and `atol` decide."""
    noise: float | None = None
    """`max_rel` of the reference against itself, with its data nudged by one ulp."""
    beyond_noise: bool = False
    """Whether a noisy result is off as a whole, by far more than the reference is from itself."""
    histogram: tuple[tuple[float, int], ...] = ()
    """If elements are off: bounds on the absolute error, and how many lie up to each."""
    error: float | None = None
    """Where a budget decides: the relative L2 error, or the share of integers that differ."""
    budget: float | None = None
    """The largest `error` that passes."""


@dataclass(frozen=True, kw_only=True)
class LayerError:
    """An inner value that two models both have, each computed from the inputs."""

    value: str
    node: str
    op_type: str
    layer: str
    error: float
    growth: float
    """The error that arises here: the value's, if both models compute it from the same values."""


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """The first value that differs although both models computed it from the same values."""

    value: str
    node: str
    op_type: str
    layer: str
    difference: Difference
    or_earlier: str | None = None
    """Stored values cannot tell the node from this other place beside it."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """The candidate, run one way on one set of inputs."""

    model: str
    inputs: str
    shapes: dict[str, tuple[int, ...]]
    library: bool
    runtime_optimizer: bool
    provider: str = "cpu"
    every_value_rounded: bool = False
    """Whether float16 was rounded after each op, which onnxruntime's CPU provider does not do."""
    verdict: Verdict
    outputs: tuple[Difference, ...] = ()
    error: str | None = None
    segments: int = 0
    """How many inner values agreed, where the outputs alone could not decide."""
    divergence: Divergence | None = None


@dataclass(frozen=True, kw_only=True)
class CheckReport:
    verdict: Verdict
    runs: tuple[Run, ...] = ()
    interface: tuple[str, ...] = ()
    """How the inputs and outputs that the models declare differ."""
    notes: tuple[str, ...] = ()
    no_evidence: tuple[str, ...] = ()
    """For each output, branch or input that the comparison says nothing about, a sentence."""
    not_run: tuple[str, ...] = ()
    """For each kernel library that ships and was not run: the cause, and the way out."""
    left_out: tuple[Path, ...] = ()
    """The kernel libraries that were found and not checked."""
    placements: tuple[Placement, ...] = ()
    """There is one for each model that ran on CUDA, and another if it did so with its library."""
    layers: tuple[LayerError, ...] = ()
    """If they were asked for, these come with the largest growth first."""
    saved_inputs: Path | None = None
    """This temporary file has the inputs of a mismatch, if they were generated."""
    models: dict[str, CheckReport] = field(default_factory=dict, hash=False)
    """A check of folders has a report for each model, by its path within them."""
    strict: bool = True
    """Whether `inconclusive` fails."""
    bounds: tuple[str, ...] = ()
    """The user's tolerances and budgets, as flags."""
    config: Path | None = None
    """The config file that the command line obeyed."""

    @property
    def passed(self) -> bool:
        """Whether `graphpass check` exits with 0."""
        is_accepted = self.verdict == Verdict.INCONCLUSIVE and not self.strict
        return self.verdict == Verdict.MATCH or is_accepted

    @property
    def failure(self) -> Run | None:
        """The run that tells most about a mismatch."""
        failed = [run for run in self.runs if run.verdict == Verdict.MISMATCH]
        return next((run for run in failed if run.divergence), failed[0] if failed else None)

    def judged_by_budget(self) -> dict[str, Difference]:
        """For each output that a budget covers, the comparison with the largest error."""
        judged = [output for run in self.runs for output in run.outputs if output.error is not None]
        worst = {o.name: o for o in sorted(judged, key=lambda output: output.error or 0.0)}
        return {output.name: worst[output.name] for output in judged}

    def summary(self) -> str:
        """The verdict and its grounds, in a sentence or two."""
        if self.models:
            name, decisive = next(e for e in self.models.items() if e[1].verdict == self.verdict)
            if self.verdict == Verdict.MATCH:
                return f"match for {len(self.models)} model{'s' * (len(self.models) > 1)}"
            return f"{name}: {decisive.summary()}"
        if self.interface:
            return f"the interfaces differ: {'; '.join(self.interface)}"
        if (failure := self.failure) is not None:
            return describe_failure(failure)
        if self.not_run:
            return f"unchecked: {'; '.join(self.not_run)}"
        if not self.runs:
            return f"{self.verdict}: {'; '.join(self.notes)}"
        cases = len({run.inputs for run in self.runs})
        scope = f"on {cases} input set{'' if cases == 1 else 's'}"
        if len({run.library for run in self.runs}) > 1:
            scope += ", with and without the library"
        if any(run.every_value_rounded for run in self.runs):
            scope += ", also with every value rounded to float16"
        if self.no_evidence:
            reasons = "; ".join(self.no_evidence[:_NAMED_OUTPUTS])
            if more := len(self.no_evidence[_NAMED_OUTPUTS:]):
                reasons += f"; and {more} more like these"
            return f"inconclusive {scope}: {reasons}. Give inputs that show more with --inputs"
        if self.verdict == Verdict.INCONCLUSIVE:
            cause = "rounding alone changes the reference's outputs too much"
            return f"inconclusive {scope}: {cause}. Give it an error budget with --max-error"
        if segments := max(run.segments for run in self.runs):
            return (
                f"match in {segments} segments {scope}; "
                "the outputs alone are inconclusive, as rounding changes them too much"
            )
        if judged := self.judged_by_budget():
            errors = (output.error or 0.0 for output in judged.values())
            return f"match within the budget {scope}; largest error {max(errors):.1e}"
        return f"match {scope}; largest relative error {largest_error(self):.1e}"


def largest_error(report: CheckReport) -> float:
    """Look at the outputs that match, each by the measure that judged it."""
    outputs = (o for run in report.runs for o in run.outputs if o.verdict == Verdict.MATCH)
    return max((o.max_rel if o.error is None else o.error for o in outputs), default=0.0)


def describe_failure(run: Run) -> str:
    where = f"on {run.inputs}" + (", with the library" if run.library else "")
    if run.provider == "cuda":
        where += ", on CUDA"
    if run.runtime_optimizer:
        where += ", once onnxruntime has optimized it"
    if run.every_value_rounded:
        where += ", once every value is rounded to float16 as on a GPU"
    wrong = next((output for output in run.outputs if output.verdict == Verdict.MISMATCH), None)
    if run.error is not None:
        text = f"the model fails {where}: {run.error}"
    elif wrong is None:
        text = f"an inner value differs {where}"
    else:
        cause = wrong.problem or f"off by up to {wrong.max_abs:.2g}"
        text = f"the output {wrong.name!r} differs {where}: {cause}"
    if (start := run.divergence) is not None:
        node = describe_place(start.op_type, start.node, start.layer)
        text += f". It starts at {start.value!r}, from {node}"
        if start.or_earlier:
            text += f", or at {start.or_earlier}"
    return text


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    found = set(verdicts)
    ranking = (Verdict.MISMATCH, Verdict.UNCHECKED, Verdict.INCONCLUSIVE)
    return next((verdict for verdict in ranking if verdict in found), Verdict.MATCH)


class MismatchError(GraphpassError):
    """The optimized model does not compute what the original does."""

    def __init__(
        self, message: str, report: CheckReport, culprit: str | None, reproducer: Path | None
    ) -> None:
        super().__init__(message, report, culprit, reproducer)
        self.report = report
        self.culprit = culprit
        """The name of the pass or kernel at fault."""
        self.reproducer = reproducer
        """A folder with the smallest pair of models that differ, and their inputs."""

    def __str__(self) -> str:
        return str(self.args[0])
