"""The wording of what `optimize` found, which the terminal and the Markdown report share."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from graphpass import OptimizeResult
from graphpass.driver.build import Library
from graphpass.driver.latency import Latency
from graphpass.driver.precision.report import LayerPrecision, PrecisionReport
from graphpass.reports.markdown import code, table
from graphpass.reports.text import describe_shapes

from .terminal import duration, file_size

ERROR_COLUMNS = ("output", "error", "budget")
WIDE_COLUMNS = ("layer", "op", "bits", "multiply-adds", "budget alone", "why it is not narrower")

_SHOWN_OUTPUTS = 6
_NAMED_LAYERS = 2


def latencies(result: OptimizeResult) -> list[Latency]:
    return list(filter(None, [result.latency, result.latency and result.latency.large]))


def sizes(result: OptimizeResult) -> str:
    return f"{file_size(result.bytes_before)} -> {file_size(result.bytes_after)}"


def describe_library(library: Library) -> str:
    status = "checked" if library.was_run else "only built, and not run"
    return f"{library.path} for {library.arch.replace(',', ', ')}: {status}"


def describe_bits(report: PrecisionReport) -> str:
    counts = Counter(layer.bits for layer in report.layers)
    parts = []
    for bits in sorted(counts):
        share = sum(layer.share or 0 for layer in report.layers if layer.bits == bits)
        work = f" ({share:.0%} of the multiply-adds)" if share else ""
        parts.append(f"{bits} in {counts[bits]} layer{'s' * (counts[bits] > 1)}{work}")
    return ", ".join(parts) or "no layer can be narrow"


def error_rows(report: PrecisionReport) -> list[list[str]]:
    """Those that use most of their budget come first."""

    def used(name: str) -> float:
        return report.errors[name] / (report.max_error[name] or 1)

    names = sorted(report.errors, key=used, reverse=True)
    return [[name, f"{report.errors[name]:.1e}", f"{report.max_error[name]:g}"] for name in names]


def precision_lines(report: PrecisionReport) -> Iterator[str]:
    rows = error_rows(report)
    for name, error, budget in rows[:_SHOWN_OUTPUTS]:
        yield f"{name}: error {error} of {budget}"
    if rows[_SHOWN_OUTPUTS:]:
        yield f"and {len(rows) - _SHOWN_OUTPUTS} more outputs, which --json lists"
    by_reason: dict[tuple[int, str], list[str]] = defaultdict(list)
    for layer in _wide_layers(report):
        by_reason[layer.bits, layer.reason or ""].append(layer.name)
    for (bits, reason), names in by_reason.items():
        more = f" and {len(names) - _NAMED_LAYERS} more" if names[_NAMED_LAYERS:] else ""
        yield f"{bits} bits for {', '.join(names[:_NAMED_LAYERS])}{more}: {reason}"


def _wide_layers(report: PrecisionReport) -> list[LayerPrecision]:
    wide = (layer for layer in report.layers if layer.reason)
    return sorted(wide, key=lambda layer: (-(layer.budget_used or 0), -(layer.share or 0)))


def to_markdown(model: str, result: OptimizeResult) -> str:
    lines = [f"## graphpass optimize: {code(model)}", ""]
    for latency in latencies(result):
        on = f" on {code(shapes)}" if (shapes := describe_shapes(latency.shapes)) else ""
        lines.append(f"- Speed-up: {latency.speedup:.2f}x, from {duration(latency.original)}{on}")
    lines.append(f"- Size: {sizes(result)}")
    lines.append(f"- Check: {code(result.check.summary()) if result.check else 'skipped'}")
    if (report := result.precision) is not None:
        lines.append(f"- Bits: {describe_bits(report)}")
    lines += [f"- {code(describe_library(library))}" for library in result.libraries]
    lines += [*(f"- {code(note)}" for note in result.notes), ""]
    if report is not None and report.errors:
        lines += table(ERROR_COLUMNS, error_rows(report))
    if report is not None and (wide := _wide_layers(report)):
        lines += table(WIDE_COLUMNS, map(_wide_row, wide))
    return "\n".join(lines)


def _wide_row(layer: LayerPrecision) -> list[str]:
    shares = ("" if share is None else f"{share:.1%}" for share in (layer.share, layer.budget_used))
    return [layer.name, layer.op_type, str(layer.bits), *shares, layer.reason or ""]
