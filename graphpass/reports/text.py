"""The wording that every form of a report shares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphpass.formats.text.ci_commands import without_ci_commands
from graphpass.verify.report import CheckReport, Difference, Run, Verdict

LAYER_COLUMNS = ("value", "op", "error", "growth")

_COLUMNS = ("output", "verdict", "max abs", "max rel", "off", "cosine", "noise")
_BUDGET_COLUMNS = ("output", "verdict", "max abs", "error", "budget", "cosine")
_SHOWN_LAYERS = 20
_SEPARATE_SETS = 3
_NAMED_SHAPES = 6


def printable(text: str) -> str:
    """The text with escapes for what would let a name steer a terminal or a CI runner."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return without_ci_commands(text)


def describe_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    sizes = [f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items() if shape]
    if len(sizes) > _NAMED_SHAPES + 1:
        sizes[_NAMED_SHAPES:] = [f"and {len(sizes) - _NAMED_SHAPES} more"]
    return " ".join(sizes)


def describe_processor(provider: str, threads: int) -> str:
    if provider == "cuda":
        return "CUDA"
    return "1 thread" if threads == 1 else f"{threads} threads"


def describe_mode(run: Run) -> str:
    library = "with library on CUDA" if run.provider == "cuda" else "with library"
    modes = {library: run.library, "ORT optimizer on": run.runtime_optimizer}
    return ", ".join(name for name, is_on in modes.items() if is_on) or "plain"


def circumstances(report: CheckReport) -> list[str]:
    """Say where the models ran, and what has loosened the check."""
    lines = [placement.summary() for placement in report.placements]
    if report.config is not None:
        lines.append(f"settings from {report.config}")
    if flags := [*report.bounds, *([] if report.strict else ["--no-strict"])]:
        lines.append(f"judged by {' '.join(flags)}")
    return lines


def remarks(report: CheckReport) -> list[str]:
    return [*circumstances(report), *report.notes]


def columns(report: CheckReport) -> tuple[str, ...]:
    return _BUDGET_COLUMNS if report.judged_by_budget() else _COLUMNS


def cells(output: Difference, titles: Sequence[str]) -> list[str]:
    known = {"output": output.name, "verdict": str(output.verdict)}
    for title, figure in {"noise": output.noise, "error": output.error}.items():
        known[title] = "" if figure is None else f"{figure:.1e}"
    if output.budget is not None:
        known["budget"] = f"{output.budget:g}"
    if output.problem is None or output.share_off != 1:
        known |= {"max abs": f"{output.max_abs:.1e}", "max rel": f"{output.max_rel:.1e}"}
        known |= {"off": f"{output.share_off:.2%}", "cosine": f"{output.cosine:.6f}"}
    return [known.get(title, "") for title in titles]


def layer_rows(report: CheckReport) -> list[list[str]]:
    """The inner values at which the error grows most. The JSON report has all."""
    return [
        [layer.value, layer.op_type, f"{layer.error:.1e}", f"{layer.growth:+.1e}"]
        for layer in report.layers[:_SHOWN_LAYERS]
    ]


def worst_by_output(runs: Sequence[Run]) -> list[Difference]:
    """For each output, the comparison that went least well."""
    severity = [Verdict.MATCH, Verdict.INCONCLUSIVE, Verdict.MISMATCH].index
    outputs = sorted(
        (output for run in runs for output in run.outputs),
        key=lambda output: (severity(output.verdict), output.error or output.max_rel),
    )
    worst = {output.name: output for output in outputs}
    return [worst[name] for name in dict.fromkeys(o.name for run in runs for o in run.outputs)]


def by_inputs(report: CheckReport) -> dict[str, list[Run]]:
    """The runs under a title for each set of inputs. Later generated sets that match share one."""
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


def failed_outputs(report: CheckReport) -> list[Difference]:
    """The outputs of the telling failure that have errors to show in a histogram."""
    if report.failure is None:
        return []
    return [output for output in report.failure.outputs if output.histogram]


def histogram_lines(output: Difference, width: int = 30) -> list[str]:
    peak = max((count for _, count in output.histogram), default=0)
    return [
        f"<= {bound:7.0e} {count:>9} {'#' * -(-count * width // peak)}".rstrip()
        for bound, count in output.histogram
    ]
