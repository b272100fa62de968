"""Generated inputs fit what the model's ops demand."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from helpers import normal, parse

import graphpass
from graphpass import limits
from graphpass.errors import RunError
from graphpass.runtime.sessions import Session
from graphpass.runtime.setup import SessionSetup

f32 = np.float32
HEADER = '<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]>'


def shapes_of(signature, body, **weights):
    model = parse(f"{HEADER} g {signature} {{ {body} }}", **weights)
    report = graphpass.check(model, model)
    assert report.passed, report.summary()
    return [run.shapes for run in report.runs]


SIZES = {
    "channels of a norm": (
        "(float[b,c,t] x) => (y)",
        "n = InstanceNormalization (x, k5, k5) y = MaxPool <kernel_shape = [40]> (n)",
    ),
    "an image that a dense layer fixes": (
        "(float[b,c,h,w] x) => (y)",
        "v = Conv <strides = [2, 2]> (x, window) f = Flatten (v) y = Gemm (f, dense)",
    ),
    "a length that a reshape divides": ("(float[n] x) => (y)", "y = Reshape (x, rows_of_37)"),
    "boxes for each score": (
        "(float[1,?,4] boxes, float[1,2,6] scores) => (y)",
        "y = NonMaxSuppression (boxes, scores, five)",
    ),
    "a sum of two lengths": (
        "(float[a] x, float[b] z, float[c] whole) => (y)",
        "j = Concat <axis = 0> (x, z) y = Add (j, whole)",
    ),
    "a constant index": ("(float[b,s] x) => (y)", "y = Gather (x, far)"),
    "the features of an LSTM": (
        "(float[t,b,f] x, int32[b2] lengths) => (y)",
        "y = LSTM <hidden_size = 2> (x, w, r, , lengths)",
    ),
    "an einsum": ("(float[a,b] x) => (y)", 'y = Einsum <equation = "ij,j->i"> (x, k5)'),
    "a rank that is not declared": ("(float[] x) => (y)", "y = Conv (x, window)"),
}
VALUES = {
    "labels": (
        "(float[16,3] x, int64[16] labels) => (y)",
        "y = SoftmaxCrossEntropyLoss (x, labels)",
    ),
    "indices of a dynamic axis": ("(float[n] x, int64[40] i) => (y)", "y = GatherElements (x, i)"),
    "coordinates": ("(float[2,3,4] x, int64[9,2] i) => (y)", "y = GatherND (x, i)"),
    "indices with an offset": ("(int64[n] i) => (y)", "j = Sub (i, far) y = Gather (k5, j)"),
    "indices of unknown use": ("(int64[30] i) => (y)", "j = Mul (i, i) y = Gather (k5, j)"),
    "a divisor": ("(int64[64] a, float[64] b) => (y)", "n = Cast <to = 7> (b) y = Div (a, n)"),
    "scales": (
        "(float[1,2,3,3] x, float[4] scales) => (float[1,2,6,9] y)",
        'y = Resize <mode = "linear"> (x, , scales)',
    ),
    "a shape": ("(float[4,35] x, int64[k] shape) => (float[7,20] y)", "y = Reshape (x, shape)"),
    "a shape to expand to": ("(float[5,1] x, int64[3] shape) => (y)", "y = Expand (x, shape)"),
    "sizes of parts": ("(float[17] x, int64[2] sizes) => (y, z)", "y, z = Split (x, sizes)"),
    "axes": ("(float[5,1,6,1] x, int64[2] axes) => (y)", "y = Squeeze (x, axes)"),
    "a fused embedding": (
        "(int32[b,s] ids, int32[b,s] kinds) => (float[b,s,5] y)",
        "y, n = com.microsoft.EmbedLayerNormalization (ids, kinds, words, words, two, k5, k5)",
    ),
    "a score over the threshold": (
        "(float[1,n,4] boxes, float[1,1,n] logits) => (y)",
        """l = Sub (logits, nine) s = Sigmoid (l) p = NonMaxSuppression (boxes, s, five, half, half)
        y = Gather (p, first)""",
    ),
}
WEIGHTS = {
    "k5": normal(5),
    "window": normal(2, 4, 3, 3),
    "dense": normal(2 * 13 * 13, 3),
    "rows_of_37": [-1, 37],
    "five": [5],
    "far": np.int64(70),
    "first": np.int64(0),
    "w": normal(1, 8, 11),
    "r": normal(1, 8, 2),
    "words": normal(200, 5),
    "two": normal(2, 5),
    "nine": f32(9),
    "half": f32([0.5]),
}


@pytest.mark.parametrize("name", SIZES | VALUES)
def test_inputs_are_found(name):
    assert len(shapes_of(*(SIZES | VALUES)[name], **WEIGHTS)) > 2


def test_small_sizes_come_before_large_ones():
    """Only the run shows that the batch has to be 2."""
    body = """s = MatMul (q, k) m = ReduceMax <keepdims = 0> (flags) i = Cast <to = 7> (m)
        y = Gather (s, i)"""
    shapes = shapes_of("(float[b,n,8] q, float[b,8,n] k) => (y)", body, flags=f32([1]))
    assert max(shape["q"][1] for shape in shapes[:3]) < 200


def test_a_run_on_generated_inputs_has_bounded_memory(monkeypatch):
    monkeypatch.setattr(limits, "MAX_GENERATED_RUN_BYTES", 2**26)
    model = parse("g (int64[1] n) => (y) { c = ConstantOfShape (n) y = ReduceSum (c) }")
    with Session(SessionSetup(model.SerializeToString(), threads=1)) as session:
        if sys.platform == "linux":
            with pytest.raises(RunError, match="alloc"):
                session.run({"n": np.array([2**26])}, is_bounded=True)
        assert session.run({"n": np.array([2**26])})["y"] == 0


DECODER = """g (float[b,2,sequence_length,16] x, int64[b,total] attention_mask,
    float[b,2,PAST,16] cache) => (y, present) {
    present = Concat <axis = 2> (cache, x) t = Transpose <perm = [0, 1, 3, 2]> (present)
    s = MatMul (x, t) u = Unsqueeze (attention_mask, axes) c = Cast <to = 1> (u) i = Sub (one, c)
    bias = Mul (i, low) a = Add (s, bias) p = Softmax (a) y = MatMul (p, present) }"""


@pytest.mark.parametrize(
    ("past", "mask"),
    [
        ("past_sequence_length", "total_sequence_length"),
        ("past_sequence_length", "past_sequence_length + sequence_length"),
        ("past_sequence_length", "past_sequence_length + 1"),
        ("p", "m"),
    ],
)
def test_a_decoder(past, mask, monkeypatch):
    # Attention over thousands of tokens takes seconds, and other tests ask for the long case.
    monkeypatch.setattr("graphpass.verify.inputs.generate.Generator._longest", lambda *_: None)

    def decoder(low):
        text = DECODER.replace("PAST", past)
        model = parse(text, axes=[1, 2], one=f32(1), low=f32(low))
        model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = mask
        return model

    runs = graphpass.check(decoder(-1e4), decoder(-1e4)).runs
    lengths = {(run.shapes["cache"][2], run.shapes["x"][2]) for run in runs}
    assert {(32, 1), (0, 13), (7, 5)} <= lengths
    runs = graphpass.check(decoder(-1e4), decoder(0)).runs
    assert [run.verdict for run in runs[:3]] == ["match", "mismatch", "mismatch"]


def test_a_decoder_of_onnxruntimes_own_ops():
    signature = """(float[b,s,64] qkv, int64[b,total] attention_mask,
        float[b,1,past,size] keys, float[b,1,past,size] values) => (y, new_keys, new_values)"""
    body = """seen = ReduceSum <keepdims = 0> (attention_mask, second) last = Sub (seen, one)
        lengths = Cast <to = 6> (last) sizes = Shape (attention_mask) width = Gather (sizes, one)
        total = Cast <to = 6> (width)
        y, new_keys, new_values = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1> (qkv, , , keys, values, lengths, total)"""
    shapes = shapes_of(signature, body, second=[1], one=np.int64(1))
    found = {(shape["keys"][2:], shape["qkv"][1]) for shape in shapes}
    assert {((32, 16), 1), ((0, 16), 13), ((7, 16), 5)} <= found


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_worker_ends_with_its_parent():
    endless = """g (int64 n, float h) => (float y) { y = Loop <body = b (int64 i, bool c, float s)
        => (bool d, float o) { d = Identity (c) o = Neg (s) }> (n, "", h) }"""
    onnx.save(parse(endless), "m.onnx")
    script = """
import numpy as np, pathlib
from graphpass.runtime import sessions, setup
session = sessions.Session(setup.SessionSetup(pathlib.Path("m.onnx")))
session.open()
print(sessions._worker()._process.pid, flush=True)
session.run({"n": np.array(2**62), "h": np.ones((), "f")})
"""

    def state(pid):
        try:
            with open(f"/proc/{pid}/stat") as file:  # noqa: PTH123
                return file.read().rpartition(")")[2].split()[0]
        except OSError:
            return "Z"

    def reaches(pid, wanted):
        return any(state(pid) == wanted or time.sleep(0.1) for _ in range(300))

    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        worker = int(parent.stdout.readline())
        was_running = reaches(worker, "R")
        parent.kill()
    if not (has_ended := reaches(worker, "Z")):
        os.kill(worker, signal.SIGKILL)
    assert was_running and has_ended
