"""A check as JUnit XML: a suite for each model, and a test case for each run."""

from __future__ import annotations

from dataclasses import replace
from xml.etree import ElementTree

from graphpass.reports.check import cells, circumstances, columns, histogram_rows
from graphpass.reports.layout import printable
from graphpass.verify.report import CheckReport, Run, Verdict, describe_failure


def to_junit(report: CheckReport) -> str:
    root = ElementTree.Element("testsuites")
    for name, part in (report.models or {"graphpass check": report}).items():
        root.append(_suite(printable(name), replace(part, config=report.config)))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _suite(title: str, report: CheckReport) -> ElementTree.Element:
    suite = ElementTree.Element("testsuite", name=title)
    interface = ElementTree.SubElement(suite, "testcase", classname="graphpass", name="interface")
    if report.interface:
        ElementTree.SubElement(interface, "failure", message=printable(report.summary()))
    if report.verdict in (Verdict.INCONCLUSIVE, Verdict.UNCHECKED):
        name = "library" if report.not_run else "evidence"
        case = ElementTree.SubElement(suite, "testcase", classname="graphpass", name=name)
        outcome = "skipped" if report.passed else "failure"
        ElementTree.SubElement(case, outcome, message=printable(report.summary()))
    for run in report.runs:
        name = printable(f"{run.inputs} ({_describe_mode(run)})")
        case = ElementTree.SubElement(suite, "testcase", classname=printable(run.model), name=name)
        if run.verdict == Verdict.MISMATCH:
            ElementTree.SubElement(case, "failure", message=printable(describe_failure(run)))
        elif run.verdict == Verdict.INCONCLUSIVE:
            ElementTree.SubElement(case, "skipped", message="inconclusive")
        ElementTree.SubElement(case, "system-out").text = _details(run, columns(report))
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    suite.set("errors", "0")
    if lines := [*circumstances(report), *report.notes]:
        ElementTree.SubElement(suite, "system-out").text = "\n".join(map(printable, lines))
    return suite


def _details(run: Run, titles: tuple[str, ...]) -> str:
    lines = []
    for output in run.outputs:
        lines.append(
            ", ".join(f"{c}: {v}" for c, v in zip(titles, cells(output, titles), strict=True) if v)
        )
        lines += [" ".join(row) for row in histogram_rows(output)]
    return "\n".join(map(printable, lines))


def _describe_mode(run: Run) -> str:
    library = "with library on CUDA" if run.provider == "cuda" else "with library"
    modes = {library: run.library, "ORT optimizer on": run.runtime_optimizer}
    modes["every value rounded"] = run.every_value_rounded
    return ", ".join(name for name, is_on in modes.items() if is_on) or "plain"
