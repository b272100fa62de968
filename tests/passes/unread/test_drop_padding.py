"""Padding is dropped with the kernels too, the check sees that, and the user is told."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from helpers import open_session, optimize_and_compare, run_in_process
from masked_models import ANY_SIZE, exposing, feeds, masked_model
from onnx import numpy_helper

import graphpass
from graphpass.passes.unread import liveness

SMALL = {"drop-padding": ANY_SIZE}
PADDED = ["right", "left", "holes", "full", "empty row", "nothing", "first hidden", "one token"]


def batches(source="ids"):
    return feeds(source, np.random.default_rng(0))


def record(model, **settings):
    settings = {"options": SMALL, "library": False} | settings
    result = graphpass.optimize(model, "out.onnx", check=False, **settings)
    return next(each for each in result.passes if each.name == "drop-padding")


def rows_computed(feed):
    hidden = open_session(exposing("out.onnx", "hidden_0")).run(["hidden_0"], feed)[0]
    return hidden.size // hidden.shape[-1]


@pytest.mark.parametrize(
    "form",
    [
        {"head": "first", "attention": "guarded", "fill": "inf"},
        {"layout": "shared heads", "positions": "rotary", "pattern": "causal", "norm": "spelled"},
        {"attention": "multi-head"},
        {"attention": "op", "opset": 23},
    ],
    ids=str,
)
def test_the_kernels_run_on_packed_rows_and_on_two_threads(form):
    chosen = [batches()[name] for name in PADDED]
    result = optimize_and_compare(masked_model(**form), chosen, threads=2, options=SMALL)
    counts = {change: n for each in result.passes for change, n in each.counts.items()}
    assert counts["attentions that skip padding"] == 2
    loops = [node for node in all_nodes(onnx.load("out.onnx").graph) if node.op_type == "Loop"]
    for loop in loops:
        assert any(node.domain.startswith("graphpass") for node in loop.attribute[0].g.node)
    assert len(loops) == 2


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def test_a_batch_with_little_padding_or_few_tokens_is_not_packed():
    record(
        masked_model(),
        target="portable",
        drop_padding=True,
        options={"drop-padding": {"min_work": 0}},
    )

    def feed(length, *kept):
        mask = (np.arange(length) < np.array(kept)[:, None]).astype(np.int64)
        return {"x": mask + 1, "mask": mask}

    assert rows_computed(feed(20, 20, 10)) == 30
    assert rows_computed(feed(20, 20, 19)) == 40
    assert rows_computed(feed(10, 10, 2)) == 20


def test_a_row_without_tokens_costs_one_row():
    record(masked_model(), target="portable", drop_padding=True)
    feed = batches()["empty row"]
    assert rows_computed(feed) == feed["mask"].sum() + 1


@pytest.mark.parametrize("target", ["portable", "cuda"])
def test_other_targets_pack_only_when_asked(target):
    def passes(**asked):
        stages = graphpass.dump(masked_model(head="tokens"), target=target, **asked)
        return {stage.record.name for stage in stages if stage.record}

    assert "drop-padding" not in passes() and "move-slices" in passes()
    assert "drop-padding" in passes(drop_padding=True) & passes(ignore_padding="mask")


def with_weight(model, shape, change):
    tensor = next(each for each in model.graph.initializer if tuple(each.dims) == shape)
    tensor.CopyFrom(
        numpy_helper.from_array(change(numpy_helper.to_array(tensor).copy()), tensor.name)
    )
    return model


def test_a_nan_in_the_padding_token_still_spoils_its_sequence():
    def spoil(table):
        table[0] = np.nan
        return table

    model, feed = with_weight(masked_model(), (20, 16), spoil), batches()["right"]
    feed["x"] = (feed["x"] + 1).clip(max=19) * feed["mask"]
    optimize_and_compare(model, [feed], options=SMALL, library=False)
    assert np.isnan(open_session("out.onnx").run(None, feed)[0]).any(1).tolist() == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(
    ("form", "op_type", "reason"),
    [
        ({"mixer": "cumsum"}, "CumSum", "this node reads the rows of all tokens"),
        ({"mixer": "quantize"}, "DynamicQuantizeLinear", "this node reads the rows of all tokens"),
        ({"head": "raw mean"}, "ReduceMean", "this node reads the rows of all tokens"),
        ({"head": "tokens"}, "LayerNormalization", "the output y has all tokens' rows"),
        ({"fill": "mild"}, "Softmax", "a fill of -5 may not hide scores that can reach"),
    ],
)
def test_a_remark_names_what_needs_the_padding(form, op_type, reason):
    (remark,) = record(masked_model(**form)).remarks
    assert remark.op_type == op_type and reason in remark.reason


def test_a_fill_that_large_scores_outweigh_is_not_trusted():
    model = masked_model(fill="1e4")
    assert record(model).counts
    (remark,) = record(with_weight(model, (16, 16), lambda query: query * 1000)).remarks
    assert "a fill of -10000 may not hide" in remark.reason


def test_a_model_that_is_too_small_to_gain_is_left_alone():
    (remark,) = record(masked_model(), options={}).remarks
    assert "a token costs only 2048 multiply-adds" in remark.reason


def test_the_summary_says_what_is_skipped_and_which_flag_would_pay(tmp_path):
    (tmp_path / "graphpass.toml").write_text("[options.drop-padding]\nmin_work = 0\n")
    onnx.save(masked_model(head="first"), "first.onnx")
    onnx.save(masked_model(head="tokens"), "tokens.onnx")
    printed = run_in_process("optimize", "first.onnx", "--no-library").out
    assert "positions outside a slice skip 38% of the weights" in printed
    assert "padded tokens skip 62% of the weights" in printed
    assert "match" in printed and "% padding" in printed
    printed = run_in_process("optimize", "tokens.onnx", "--no-library", "--no-check").out
    assert "--ignore-padding mask gains up to 2.0x" in printed


def checked(model):
    options = {"drop-padding": {"min_work": 0}}
    return graphpass.optimize(model, "out.onnx", library=False, measure=False, options=options)


@pytest.mark.parametrize(
    "form", [{}, {"dims": "static"}, {"head": "last", "pattern": "causal", "fill": "inf"}], ids=str
)
def test_the_check_vouches_for_every_branch(form):
    """No mask lets the last of these models pack its rows, so that branch is forced."""
    result = checked(masked_model(**form))
    assert result.check.verdict == graphpass.Verdict.MATCH
    assert result.ops_after["Loop"] == 2


def test_the_check_catches_a_pass_that_keeps_only_what_the_mask_shows(monkeypatch):
    def reads_nothing(self, emitter, *_):
        return emitter.number(0)

    monkeypatch.setattr(liveness.Liveness, "_read_by", reads_nothing)
    with pytest.raises(graphpass.MismatchError, match="The pass drop-padding is at fault"):
        checked(masked_model(head="last"))


@pytest.mark.parametrize("batch", ["right", "full", "one sequence"])
def test_outputs_that_were_stored_for_one_batch_vouch_for_both_sides(batch):
    model, feed = masked_model(layout="read sizes", head="first"), batches()[batch]
    options = {"drop-padding": {"min_work": 0}}
    settings = {"target": "portable", "drop_padding": True, "options": options, "check": False}
    graphpass.optimize(model, "out.onnx", **settings)
    expected = {"y": open_session(model).run(None, feed)[0]}
    assert graphpass.check("out.onnx", inputs=feed, expected=expected).passed

    # A fault in the branch that this batch does not take is then no match.
    faulty = onnx.load("out.onnx")
    taken = "else_branch" if batch == "right" else "then_branch"
    *_, last = (node for node in faulty.graph.node if node.op_type == "If")
    branch = next(each.g for each in last.attribute if each.name == taken)
    branch.node.append(onnx.helper.make_node("Neg", [branch.output[0].name], ["negated"]))
    branch.output[0].name = "negated"
    report = graphpass.check(faulty, inputs=feed, expected=expected)
    assert report.verdict == graphpass.Verdict.INCONCLUSIVE


def test_a_fixed_length_with_a_moved_slice_is_a_match_and_loads_quietly(capfd):
    result = checked(masked_model(dims="static", head="last", pattern="causal"))
    assert result.check.verdict == graphpass.Verdict.MATCH and result.ops_after["Loop"] == 2
    ort.InferenceSession("out.onnx")
    assert not capfd.readouterr().err


def test_padding_stays_where_the_sign_of_a_masked_zero_would_show():
    model = masked_model()
    *_, masked, total, _ = model.graph.node
    model.graph.node.insert(-2, onnx.helper.make_node("Reciprocal", masked.output, ["inverse"]))
    total.input[0] = "inverse"
    assert not record(model).counts
