"""The sections in which `optimize`, `grad`, `bench` and `dump` sum up their results."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from graphpass import Benchmark, FolderResult, GradResult, OptimizeResult, Verdict
from graphpass.driver.build import Library
from graphpass.driver.latency import Latency
from graphpass.driver.precision.report import PrecisionReport
from graphpass.errors import first_few
from graphpass.pipeline.manager import PassRecord
from graphpass.reports.check import VERDICT_STYLES, summary_of
from graphpass.reports.layout import Cell, Row, Section, Styled, describe_shapes
from graphpass.reports.markdown import code, to_markdown
from graphpass.verify.report import largest_error

from .layer_tree import layer_tree
from .units import duration, file_size

_PASS_COLUMNS = ("pass", "nodes before", "after", "net", "time", "changes")
_FOLDER_COLUMNS = ("model", "check", "error", "nodes", "kernels", "size", "time before", "speed-up")
_LAYER_COLUMNS = ("layer", "op", "bits", "multiply-adds", "budget alone", "why not fewer bits")
_CHANGED_OPS, _TIMED_OPS = 8, 12
_NAMED_KERNELS = 5
_PRECISION_ROWS = 6


def model_sections(result: OptimizeResult, was_kept: bool) -> list[Section]:
    sections = [_op_table(result), *_precision_tables(result.precision)]
    lines = list(_findings(result))
    if was_kept:
        files = result.output, result.data, None if result.libraries else result.library
        lines.append(["wrote", ", ".join(str(file) for file in files if file)])
    sections.append(Section(lines))
    if was_kept and not result.output.name.endswith(("txt", "text")):
        keywords = _session_keywords(result)
        sections.append(_usage(f"session = graphpass.session({str(result.output)!r}{keywords})"))
    return sections


def folder_sections(result: FolderResult, verbose: bool, remarks: bool) -> list[Section]:
    sections = []
    for name, own in result.models.items():
        sections += pass_sections(own.passes, verbose, remarks, title=name)
    library = f", with {result.library.name} for {result.arch}" if result.library else ""
    bits = [
        [name, _describe_bits(own.precision)]
        for name, own in result.models.items()
        if own.precision
    ]
    return [
        *sections,
        Section([_folder_row(name, own) for name, own in result.models.items()], _FOLDER_COLUMNS),
        Section(bits, ("model", "bits")),
        Section([*_library_lines(result.libraries), ["wrote", f"{result.output}{library}"]]),
        _usage(f"options = graphpass.session_options({str(result.output)!r}, trust_library=True)"),
    ]


def optimize_as_markdown(models: Mapping[str, OptimizeResult]) -> str:
    text = ""
    for name, result in models.items():
        notes = Section([[note] for note in warnings(name, result)])
        sections = [*model_sections(result, was_kept=False), notes]
        text += to_markdown(f"graphpass optimize: {code(name)}", sections)
    return text


def warnings(model: str, result: OptimizeResult) -> list[str]:
    notes = result.check.notes if result.check else ()
    if result.check and result.check.verdict == Verdict.UNCHECKED:
        notes = (
            f"the output is UNCHECKED, because {notes[0]}\n"
            f"With --strict, an unchecked {model} is an error",
        )
    return [*result.notes, *notes]


def _session_keywords(result: OptimizeResult) -> str:
    keywords = ""
    if result.libraries:
        keywords = ", trust_library=True"
    elif result.library:
        keywords = f", library={str(result.library)!r}"
    elif result.kernels:
        keywords = ", require_kernels=False"
    if "sm_" in (result.arch or "") or (result.check and result.check.placements):
        keywords += ", providers=['CUDAExecutionProvider']"
    return keywords


def _usage(statement: str) -> Section:
    return Section([[Styled(f"  {line}", "cyan")] for line in ("import graphpass", statement)])


def _op_table(result: OptimizeResult) -> Section:
    before, after = result.ops_before, result.ops_after
    counts = {op: (before.get(op, 0), after.get(op, 0)) for op in {**before, **after}}
    changed = sorted(counts, key=lambda op: -abs(counts[op][0] - counts[op][1]))[:_CHANGED_OPS]
    shown = {op: counts[op] for op in changed if counts[op][0] != counts[op][1]}
    rest = [pair for op, pair in counts.items() if op not in shown]
    if rest and shown:
        shown["others"] = sum(old for old, _ in rest), sum(new for _, new in rest)
    rows = [[op, str(old), str(new)] for op, (old, new) in shown.items()]
    totals = ("total", str(sum(before.values())), str(sum(after.values())))
    return Section([*rows, [Styled(cell, "bold") for cell in totals]], ("op", "before", "after"))


def _findings(result: OptimizeResult) -> Iterator[Row]:
    kernels = "with 1 kernel" if result.kernels == 1 else f"sharing {result.kernels} kernels"
    built = f", {kernels} for {result.arch.replace(',', ', ')}" if result.arch else ""
    yield "groups", f"{result.groups}{built}"
    findings = (finding for record in result.passes for finding in record.findings)
    for index, finding in enumerate(findings):
        yield "" if index else "unread", finding
    yield from _guard_lines(result)
    if result.precision is not None:
        yield "bits", _describe_bits(result.precision)
        if (forecast := result.precision.forecast) is not None:
            yield "budget", f"further inputs like these should use under {forecast:.0%} of it"
    yield "size", _sizes(result)
    if (check := result.check) is None:
        yield "check", Styled("skipped", "yellow")
    elif check.verdict == Verdict.UNCHECKED:
        yield "check", Styled("UNCHECKED", VERDICT_STYLES[check.verdict])
    else:
        yield "check", summary_of(check)
    for placement in check.placements[-1:] if check else ():
        yield "", Styled(placement.summary(), "dim")
    for latency in _latencies(result):
        best = latency.with_library or latency.without_library
        speedup = Styled(f"{latency.speedup:.2f}x", "bold red" if latency.slower_on else "bold")
        line: list[Cell] = [f"{duration(latency.original)} -> {duration(best)},", speedup]
        if latency.with_library:
            line.append(f"({latency.original / latency.without_library:.2f}x without the library)")
        yield "latency", *line
        padding = f"{latency.padding:.0%} padding, " if latency.padding else ""
        setting = (
            f"{_processor(latency)}, ORT_ENABLE_ALL, {padding}{describe_shapes(latency.shapes)}"
        )
        yield "", Styled(setting[:90], "dim")
    yield from _library_lines(result.libraries)


def _guard_lines(result: OptimizeResult) -> Iterator[Row]:
    if slow := result.slow_kernels:
        text = f"left out {len(slow)} of {result.kernels} kernels, whose function bodies are faster"
        yield "guard", Styled(text, "yellow")
    for kernel in slow[:_NAMED_KERNELS]:
        if kernel.slowdown is None:
            why = f"the model took {kernel.model_slowdown:.2f}x as long with the library"
        else:
            why = f"took {kernel.slowdown:.2f}x as long as its body"
        place = f" in {first_few(kernel.layers, 1)}" if kernel.layers else ""
        yield "", Styled(f"{kernel.name} ({kernel.variant}){place}: {why}", "dim")
    if len(slow) > _NAMED_KERNELS:
        yield "", Styled(f"and {len(slow) - _NAMED_KERNELS} more, which --json lists", "dim")


def _library_lines(libraries: Sequence[Library]) -> Iterator[Row]:
    for index, library in enumerate(libraries):
        status = "checked" if library.was_run else "only built, and not run"
        text = f"{library.path} for {library.arch.replace(',', ', ')}: {status}"
        yield "" if index else "built", Styled(text, "" if library.was_run else "yellow")


def _describe_bits(report: PrecisionReport) -> str:
    counts = Counter(layer.bits for layer in report.layers)
    parts = []
    for bits in sorted(counts):
        share = sum(layer.share or 0 for layer in report.layers if layer.bits == bits)
        work = f" ({share:.0%} of the multiply-adds)" if share else ""
        parts.append(f"{bits} in {counts[bits]} layer{'s' * (counts[bits] > 1)}{work}")
    return ", ".join(parts) or "no layer can have fewer"


def _precision_tables(report: PrecisionReport | None) -> Iterator[Section]:
    """In both, what uses most of the budget comes first."""
    if report is None:
        return
    errors, budgets = report.errors, report.max_error
    names = sorted(errors, key=lambda name: errors[name] / (budgets[name] or 1), reverse=True)
    rows = [[name, f"{errors[name]:.1e}", f"{budgets[name]:g}"] for name in names]
    yield Section(rows, ("output", "error", "budget"), shown=_PRECISION_ROWS)
    rows = []
    for layer in sorted(report.layers, key=lambda e: (-(e.budget_used or 0), -(e.share or 0))):
        if layer.reason:
            shares = ("" if s is None else f"{s:.1%}" for s in (layer.share, layer.budget_used))
            name = layer.layer or layer.name
            rows.append([name, layer.op_type, str(layer.bits), *shares, layer.reason])
    yield Section(rows, _LAYER_COLUMNS, shown=_PRECISION_ROWS).without_empty_columns()


def _folder_row(name: str, result: OptimizeResult) -> Row:
    check, latencies, error = result.check, _latencies(result), ""
    if check and check.passed:
        is_noise = any(run.segments for run in check.runs)  # Only the segments' errors count then.
        error = "in segments" if is_noise else f"{largest_error(check):.1e}"
    return [
        name,
        Styled(check.verdict, VERDICT_STYLES[check.verdict]) if check else "skipped",
        error,
        f"{sum(result.ops_before.values())} -> {sum(result.ops_after.values())}",
        str(result.kernels - len(result.slow_kernels)),
        _sizes(result),
        ", ".join(duration(latency.original) for latency in latencies),
        ", ".join(f"{latency.speedup:.2f}x" for latency in latencies),
    ]


def pass_sections(
    records: Sequence[PassRecord], table: bool, remarks: bool, title: str = ""
) -> list[Section]:
    """The table gives each pass a line. Under `simplify`, each pass has one for all rounds."""
    rows = []
    for record in records if table else ():
        nodes = str(record.nodes_before), str(record.nodes_after)
        rows.append([record.name, *nodes, *_totals([record])])
        for name in dict.fromkeys(inner.name for inner in record.inner):
            rounds = [inner for inner in record.inner if inner.name == name]
            rows.append([f"  {name}", "", "", *_totals(rounds)])
    lines = [[line] for line in remark_lines(records) if remarks]
    return [Section(rows, _PASS_COLUMNS, title), Section(lines, title=title)]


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
            place = f"{remark.node} in {remark.layer}" if remark.layer else remark.node
            nodes[record.name, remark.op_type, remark.reason].append(place)
    for (name, op_type, reason), names in nodes.items():
        yield f"{name}: {op_type} {first_few(names)}: {reason}"


def grad_section(result: GradResult) -> Section:
    lines = []
    for title, half in (("forward", result.forward), ("backward", result.backward)):
        paths = ", ".join(str(path) for path in (half.output, half.library) if path)
        lines += [(title, f"{paths} ({sum(half.ops.values())} nodes)")]
        lines += [("  takes", first_few(half.inputs, 4)), ("  gives", first_few(half.outputs, 4))]
    error = max((check.error for check in result.checks), default=0)
    sets = len({check.inputs for check in result.checks})
    agreed = f"{len(result.wrt)} gradients match finite differences on {sets} input sets"
    return Section(
        [*lines, ("check", f"{agreed}; largest error {error:.1e}" if sets else "skipped")]
    )


def bench_sections(benchmarks: Sequence[Benchmark]) -> Iterator[Section]:
    for _, group in itertools.groupby(benchmarks, key=lambda result: result.inputs):
        results = list(group)
        first, where = results[0], _processor(results[0])
        if first.provider == "cuda":
            where += (
                ", with copies from and to the host" if first.host_copies else ", data on the GPU"
            )
        title = f"{first.inputs}: {describe_shapes(first.shapes)} ({where}, {first.rounds} rounds)"
        rows = [
            [
                f"{number}. {result.model}{' + library' if result.library else ''}",
                duration(result.median),
                f"{duration(result.low)} to {duration(result.high)}",
                "" if result.speedup is None else f"{result.speedup:.2f}x",
            ]
            for number, result in enumerate(results, 1)
        ]
        yield Section(rows, ("model", "median", "middle half", "speed-up"), title)
        yield _time_by_op(results)
        yield layer_tree(results)


def _time_by_op(results: Sequence[Benchmark]) -> Section:
    seconds: dict[str, float] = defaultdict(float)
    cells: dict[str, list[str]] = defaultdict(lambda: [""] * len(results))
    for index, result in enumerate(results):
        for op in result.ops:
            seconds[op.op_type] += op.seconds
            cells[op.op_type][index] = f"{duration(op.seconds)} ({op.nodes})"
    slowest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_TIMED_OPS]
    columns = ["time (nodes) by op", *(f"{number}." for number in range(1, len(results) + 1))]
    return Section([[name, *cells[name]] for name in slowest], columns)


def _latencies(result: OptimizeResult) -> list[Latency]:
    return list(filter(None, [result.latency, result.latency and result.latency.large]))


def _processor(timing: Latency | Benchmark) -> str:
    if timing.provider == "cuda":
        return "CUDA"
    return "1 thread" if timing.threads == 1 else f"{timing.threads} threads"


def _sizes(result: OptimizeResult) -> str:
    return f"{file_size(result.bytes_before)} -> {file_size(result.bytes_after)}"
