"""Runs the cases of every pass, which lie in .onnxtxt files beside the other tests of its folder.

A case is ONNX text. `# RUN:` gives the pipeline, and FileCheck lines say what `dump` must then
print. `# WRT:` names the inputs that get gradients. A case that looks for `remark:` gets the
remarks after the model. Every case is also run through onnxruntime, before and after, and
the facts are derived again after each pass.
"""

import re
from pathlib import Path

import pytest
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options
from soundness import assert_facts_rederive

import graphpass
from graphpass.passes.simplify import chains
from graphpass.pipeline import manager

HEADER = '<ir_version: 10, opset_import: ["": 20, "local": 1]>\n'
TESTS = Path(__file__).parent


def cases():
    for path in sorted(TESTS.rglob("*.onnxtxt")):
        if not path.is_relative_to(TESTS / "data"):
            preamble, *sections = path.read_text().split("\n# ---- ")
            for section in sections:
                title, _, text = section.partition("\n")
                yield pytest.param(preamble, text, id=f"{path.stem}: {title}")


def setting(name, preamble, text):
    prefix, lines = f"# {name}:", [*preamble.splitlines(), *text.splitlines()]
    found = [line.removeprefix(prefix).strip() for line in lines if line.startswith(prefix)]
    return found[-1] if found else ()


@pytest.fixture(autouse=True)
def rederived_facts(monkeypatch):
    run_pass = manager._run_pass

    def run_and_compare(context, *arguments):
        record = run_pass(context, *arguments)
        if record.counts:
            assert_facts_rederive(context.model, context.facts)
        return record

    monkeypatch.setattr(manager, "_run_pass", run_and_compare)


def test_a_replacement_of_another_shape_is_noticed(monkeypatch):
    def drops_the_transpose(rewriter, node):
        return rewriter.op("Neg", node.inputs[0])

    monkeypatch.setitem(chains._RULES, "Transpose", [drops_the_transpose])
    Path("case.onnxtxt").write_text(HEADER + "g (float[n,m] x) => (y) { y = Transpose (x) }")
    with pytest.raises(AssertionError, match="'y'"):
        list(graphpass.dump("case.onnxtxt", passes="chains"))


@pytest.mark.parametrize(("preamble", "text"), list(cases()))
def test_case(preamble, text):
    passes, wrt = setting("RUN", preamble, text), setting("WRT", preamble, text)
    Path("case.onnxtxt").write_text(text if "<ir_version" in text else HEADER + text)
    *_, last = stages = list(graphpass.dump("case.onnxtxt", passes=passes, wrt=wrt))
    printed = re.sub(r"(?m)^( *)\[.*?\] ", r"\1", last.text(patches=False))  # Names repeat ops.
    if "remark:" in text:
        remarks = [remark for stage in stages[1:] for remark in stage.record.remarks]
        printed += "".join(f"remark: {remark.reason}\n" for remark in remarks)

    Path("printed.txt").write_text(printed, "utf-8")
    options = parse_argv_options(["filecheck", "case.onnxtxt", "--input-file", "printed.txt"])
    assert Matcher.from_opts(options).run() == 0, printed

    if not wrt:
        assert graphpass.optimize("case.onnxtxt", passes=passes, measure=False).check.passed
    elif "differentiate" in passes:
        result = graphpass.grad("case.onnxtxt", wrt, "out", passes=passes, library=False)
        assert result.checks and all(check.passed for check in result.checks)
    else:
        last.save("after.onnxtxt")
        assert graphpass.check("case.onnxtxt", "after.onnxtxt").passed
