"""The sections of a check's report, with the wording that JUnit shares."""

from __future__ import annotations

from collections.abc import Sequence

from graphpass.reports.layout import Cell, Section, Styled, describe_shapes
from graphpass.reports.markdown import code, to_markdown
from graphpass.verify.report import CheckReport, Difference, Run, Verdict

VERDICT_STYLES = {
    Verdict.MATCH: "green",
    Verdict.MISMATCH: "bold red",
    Verdict.INCONCLUSIVE: "yellow",
    Verdict.UNCHECKED: "bold yellow",
}
_LAYER_COLUMNS = ("value", "layer", "op", "error", "growth")
_COLUMNS = ("output", "verdict", "max abs", "max rel", "off", "cosine", "noise")
_BUDGET_COLUMNS = ("output", "verdict", "max abs", "error", "budget", "cosine")
_SHOWN_LAYERS = 20
_SEPARATE_SETS = 3
_BAR_WIDTH = 30


def check_sections(report: CheckReport) -> list[Section]:
    """Return the figures. A check of folders has a line for each model."""
    if report.models:
        models = [(name, summary_of(part)) for name, part in report.models.items()]
        return [Section(models, ("model", "check"), names=2)]
    sections, titles = [], columns(report)
    for title, runs in _by_inputs(report).items():
        sections.append(Section([cells(o, titles) for o in _worst_by_output(runs)], titles, title))
    for output in report.failure.outputs if report.failure else ():
        title = f"absolute errors of {output.name}"
        sections.append(Section(histogram_rows(output), ("error", "elements", ""), title, names=0))
    layers = [
        [inner.value, inner.layer, inner.op_type, f"{inner.error:.1e}", f"{inner.growth:.1e}"]
        for inner in report.layers[:_SHOWN_LAYERS]
    ]
    title = f"where the error grows, of {len(report.layers)} inner values"
    return [*sections, Section(layers, _LAYER_COLUMNS, title, names=3).without_empty_columns()]


def check_as_markdown(report: CheckReport, title: str = "graphpass check", level: int = 2) -> str:
    """The verdict comes first here. Each model of a folder follows, with its own figures."""
    outcome = str(report.verdict)
    if report.verdict not in (Verdict.MATCH, Verdict.MISMATCH):
        outcome += ", accepted" if report.passed else ", failed"
    lines = Section([[line] for line in (report.summary(), *circumstances(report), *report.notes)])
    text = to_markdown(f"{title}: {outcome}", [lines, *check_sections(report)], level)
    for name, part in report.models.items():
        text += check_as_markdown(part, code(name), level + 1)
    return text


def summary_of(report: CheckReport) -> Styled:
    return Styled(report.summary(), VERDICT_STYLES[report.verdict])


def circumstances(report: CheckReport) -> list[str]:
    """Say where the models ran, and what has loosened the check."""
    lines = [placement.summary() for placement in report.placements]
    if report.config is not None:
        lines.append(f"settings from {report.config}")
    if flags := [*report.bounds, *([] if report.strict else ["--no-strict"])]:
        lines.append(f"judged by {' '.join(flags)}")
    return lines


def columns(report: CheckReport) -> tuple[str, ...]:
    return _BUDGET_COLUMNS if report.judged_by_budget() else _COLUMNS


def cells(output: Difference, titles: Sequence[str]) -> list[Cell]:
    verdict = Styled(output.verdict, VERDICT_STYLES[output.verdict])
    known: dict[str, Cell] = {"output": output.name, "verdict": verdict}
    for title, figure in {"noise": output.noise, "error": output.error}.items():
        known[title] = "" if figure is None else f"{figure:.1e}"
    if output.budget is not None:
        known["budget"] = f"{output.budget:g}"
    if output.problem is None or output.share_off != 1:
        known |= {"max abs": f"{output.max_abs:.1e}", "max rel": f"{output.max_rel:.1e}"}
        known |= {"off": f"{output.share_off:.2%}", "cosine": f"{output.cosine:.6f}"}
    return [known.get(title, "") for title in titles]


def _worst_by_output(runs: Sequence[Run]) -> list[Difference]:
    """Return for each output the comparison that went least well."""
    severity = [Verdict.MATCH, Verdict.INCONCLUSIVE, Verdict.MISMATCH].index
    outputs = sorted(
        (output for run in runs for output in run.outputs),
        key=lambda output: (severity(output.verdict), output.error or output.max_rel),
    )
    worst = {output.name: output for output in outputs}
    return [worst[name] for name in dict.fromkeys(o.name for run in runs for o in run.outputs)]


def _by_inputs(report: CheckReport) -> dict[str, list[Run]]:
    """Give each set of inputs a title. Later generated sets that match share one."""
    by_label: dict[str, list[Run]] = {}
    for run in report.runs:
        by_label.setdefault(run.inputs, []).append(run)
    ordinary = [
        label
        for label, runs in list(by_label.items())[_SEPARATE_SETS:]
        if label.startswith(("generated ", "golden "))
        and all(r.verdict != Verdict.MISMATCH for r in runs)
    ]
    groups = {
        f"{label}: {describe_shapes(runs[0].shapes)}".rstrip(": "): runs
        for label, runs in by_label.items()
        if label not in ordinary or len(ordinary) == 1
    }
    if len(ordinary) > 1:
        title = f"{len(ordinary)} more input sets, at their worst"
        groups[title] = [run for label in ordinary for run in by_label[label]]
    return groups


def histogram_rows(output: Difference) -> list[list[str]]:
    peak = max((count for _, count in output.histogram), default=0)
    return [
        [f"<= {bound:.0e}", str(count), "#" * -(-count * _BAR_WIDTH // peak)]
        for bound, count in output.histogram
    ]
