"""The screen that `optimize` ends with."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from graphpass import CheckReport, FolderResult, OptimizeResult, Verdict
from graphpass.driver.build import Library
from graphpass.pipeline.manager import PassRecord
from graphpass.reports.text import describe_processor, describe_shapes, printable
from graphpass.verify.report import largest_error

from . import findings
from .terminal import duration, plain, table, warn

VERDICT_STYLES = {
    Verdict.MATCH: "green",
    Verdict.MISMATCH: "bold red",
    Verdict.INCONCLUSIVE: "yellow",
    Verdict.UNCHECKED: "bold yellow",
}

_OP_ROWS = 8
_NAMED_NODES = 3
_NAMED_KERNELS = 5


def show_optimization(
    screen: Console, model: str, result: OptimizeResult, was_kept: bool, verbose: bool, why: bool
) -> None:
    _show_passes(screen, result, verbose, why)
    screen.print(_op_table(result))
    screen.print()
    for title, content in _findings(result, was_kept):
        screen.print(plain(f"{title:8}", "dim"), content)
    if was_kept and not result.output.name.endswith(("txt", "text")):
        library = f", library={str(result.library)!r}" if result.library else ""
        library = ", trust_library=True" if result.libraries else library
        if result.kernels and not library:
            library = ", require_kernels=False"
        if "sm_" in (result.arch or "") or (result.check and result.check.placements):
            library += ", providers=['CUDAExecutionProvider']"
        screen.print(plain("\n  import graphpass", "cyan"))
        screen.print(
            plain(f"  session = graphpass.session({str(result.output)!r}{library})", "cyan")
        )
    for note in _warnings(model, result):
        warn(note)


def show_folder(screen: Console, result: FolderResult, verbose: bool, why: bool) -> None:
    rows = []
    for name, own in result.models.items():
        if verbose or why:
            screen.print(plain(name, "bold"))
            _show_passes(screen, own, verbose, why)
        rows.append(_folder_row(name, own))
    columns = ["model", "check", "error", "nodes", "kernels", "size", "time before", "speed-up"]
    screen.print(table(columns, rows, left=2))
    screen.print()
    for title, content in _library_lines(result.libraries):
        screen.print(plain(f"{title:8}", "dim"), content)
    library = f", with {result.library.name} for {result.arch}" if result.library else ""
    screen.print(plain(f"{'wrote':8}", "dim"), plain(f"{result.output}{library}"))
    screen.print(plain("\n  import graphpass", "cyan"))
    call = f"graphpass.session_options({str(result.output)!r}, trust_library=True)"
    screen.print(plain(f"  options = {call}", "cyan"))
    for name, own in result.models.items():
        for note in _warnings(name, own):
            warn(f"{name}: {note}")


def _error_cell(check: CheckReport) -> str:
    if any(run.segments for run in check.runs):  # The outputs' errors are then only noise.
        return "in segments"
    return f"{largest_error(check):.1e}"


def _folder_row(name: str, result: OptimizeResult) -> list[str | Text]:
    check, latencies = result.check, findings.latencies(result)
    return [
        name,
        plain(check.verdict, VERDICT_STYLES[check.verdict]) if check else "skipped",
        _error_cell(check) if check and check.passed else "",
        f"{sum(result.ops_before.values())} -> {sum(result.ops_after.values())}",
        str(result.kernels - len(result.slow_kernels)),
        findings.sizes(result),
        ", ".join(duration(latency.original) for latency in latencies),
        ", ".join(f"{latency.speedup:.2f}x" for latency in latencies),
    ]


def _show_passes(screen: Console, result: OptimizeResult, verbose: bool, why: bool) -> None:
    if verbose:
        screen.print(pass_table(result.passes))
        screen.print()
    if why:
        for line in remark_lines(result.passes):
            screen.print(plain(line))


def _library_lines(libraries: Sequence[Library]) -> Iterator[tuple[str, Text]]:
    for index, library in enumerate(libraries):
        style = "" if library.was_run else "yellow"
        yield "" if index else "built", plain(findings.describe_library(library), style)


def _warnings(model: str, result: OptimizeResult) -> Iterator[str]:
    yield from result.notes
    if result.check is None:
        return
    if result.check.verdict != Verdict.UNCHECKED:
        yield from result.check.notes
    else:
        yield (
            f"the output is UNCHECKED, because {result.check.notes[0]}\n"
            f"With --strict, an unchecked {model} is an error"
        )


def pass_table(records: Iterable[PassRecord]) -> Table:
    """Give each pass a line. Under `simplify`, each of its passes has one for all rounds."""
    rows = []
    for record in records:
        nodes = str(record.nodes_before), str(record.nodes_after)
        rows.append([record.name, *nodes, *_totals([record])])
        for name in dict.fromkeys(inner.name for inner in record.inner):
            rounds = [inner for inner in record.inner if inner.name == name]
            rows.append([f"  {name}", "", "", *_totals(rounds)])
    result = table(["pass", "nodes before", "after", "net", "time", "changes"], rows)
    result.columns[-1].justify = "left"
    return result


def _totals(records: Sequence[PassRecord]) -> list[str]:
    net = sum(record.nodes_after - record.nodes_before for record in records)
    seconds = sum(record.seconds for record in records)
    return [f"{net:+}" if net else "", duration(seconds), describe_counts(*records)]


def describe_counts(*records: PassRecord) -> str:
    counts: Counter[str] = Counter()
    for record in records:
        counts.update(record.counts)
    return ", ".join(f"{change}: {times}" for change, times in counts.items())


def remark_lines(records: Iterable[PassRecord]) -> Iterator[str]:
    """Yield a line for each reason, with a few of the nodes that it applies to."""
    nodes: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for record in records:
        for remark in record.remarks:
            nodes[record.name, remark.op_type, remark.reason].append(remark.node)
    for (name, op_type, reason), names in nodes.items():
        more = f" and {len(names) - _NAMED_NODES} more" if len(names) > _NAMED_NODES else ""
        yield f"{name}: {op_type} {', '.join(names[:_NAMED_NODES])}{more}: {reason}"


def _op_table(result: OptimizeResult) -> Table:
    before, after = result.ops_before, result.ops_after
    counts = {op: (before.get(op, 0), after.get(op, 0)) for op in {**before, **after}}
    changed = sorted(counts, key=lambda op: -abs(counts[op][0] - counts[op][1]))[:_OP_ROWS]
    shown = {op: counts[op] for op in changed if counts[op][0] != counts[op][1]}
    rest = [pair for op, pair in counts.items() if op not in shown]
    if rest and shown:
        shown["others"] = sum(old for old, _ in rest), sum(new for _, new in rest)
    rows = [[plain(op), plain(str(old)), plain(str(new))] for op, (old, new) in shown.items()]
    totals = ("total", str(sum(before.values())), str(sum(after.values())))
    return table(["op", "before", "after"], [*rows, [plain(cell, "bold") for cell in totals]])


def _guard_lines(result: OptimizeResult) -> Iterator[str]:
    slow = result.slow_kernels
    if not slow:
        return
    yield f"left out {len(slow)} of {result.kernels} kernels, whose function bodies are faster"
    for kernel in slow[:_NAMED_KERNELS]:
        if kernel.slowdown is None:
            why = f"the model took {kernel.model_slowdown:.2f}x as long with the library"
        else:
            why = f"took {kernel.slowdown:.2f}x as long as its body"
        yield f"{kernel.name} ({kernel.variant}): {why}"
    if len(slow) > _NAMED_KERNELS:
        yield f"and {len(slow) - _NAMED_KERNELS} more, which --json lists"


def _findings(result: OptimizeResult, was_kept: bool) -> Iterator[tuple[str, Text]]:
    arches = (result.arch or "").replace(",", ", ")
    if not result.arch:
        kernels = ""
    elif result.kernels == 1:
        kernels = f", with 1 kernel for {arches}"
    else:
        kernels = f", sharing {result.kernels} kernels for {arches}"
    yield "groups", plain(f"{result.groups}{kernels}")
    for index, text in enumerate(_guard_lines(result)):
        yield ("", plain(text, "dim")) if index else ("guard", plain(text, "yellow"))
    if result.precision is not None:
        yield "bits", plain(findings.describe_bits(result.precision))
        yield from (("", plain(line, "dim")) for line in findings.precision_lines(result.precision))
    yield "size", plain(findings.sizes(result))
    if result.check is None:
        yield "check", plain("skipped", "yellow")
    else:
        is_unchecked = result.check.verdict == Verdict.UNCHECKED
        summary = "UNCHECKED" if is_unchecked else result.check.summary()
        yield "check", plain(summary, VERDICT_STYLES[result.check.verdict])
        for placement in result.check.placements[-1:]:
            yield "", plain(printable(placement.summary()), "dim")
    for latency in findings.latencies(result):
        best = latency.with_library or latency.without_library
        line = plain(f"{duration(latency.original)} -> {duration(best)}, ")
        line.append(f"{latency.speedup:.2f}x", "bold red" if latency.slower_on else "bold")
        if latency.with_library:
            line.append(f" ({latency.original / latency.without_library:.2f}x without the library)")
        yield "latency", line
        setting = f"{describe_processor(latency.provider, latency.threads)}, ORT_ENABLE_ALL"
        yield "", plain(f"{setting}, {describe_shapes(latency.shapes)}"[:90], "dim")
    yield from _library_lines(result.libraries)
    if was_kept:
        files = result.output, result.data, None if result.libraries else result.library
        yield "wrote", plain(", ".join(str(file) for file in files if file))
