"""Small transformers in the many forms that exporters give them, and batches to feed them."""

from dataclasses import dataclass, fields

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH, HEADS, WORDS = 16, 4, 20
DEPTH = WIDTH // HEADS
STATIC = (3, 12)
FILLS = {
    "lowest": float(np.finfo(np.float32).min),
    "1e4": -1e4,
    "1e9": -1e9,
    "mild": -5.0,
    "inf": -np.inf,
}
ANY_SIZE = {"min_work": 0, "min_rows": 0}
"""With these options, drop-padding takes models and batches as small as these."""


@dataclass(frozen=True)
class Form:
    dims: str = "named"
    source: str = "ids"
    attention: str = "spelled"
    layout: str = "copied sizes"
    fill: str = "lowest"
    pattern: str = "padding"
    positions: str = "none"
    norm: str = "post"
    mixer: str = "none"
    head: str = "mean"
    opset: int = 20


CHOICES = {
    "dims": ["named", "apart", "static"],
    "source": ["ids", "features"],
    "attention": ["spelled", "spelled", "guarded", "where", "op", "multi-head", "projecting"],
    "layout": ["copied sizes", "read sizes", "flat products", "tokens first", "shared heads"],
    "fill": ["lowest", "lowest", "1e4", "inf", "mild"],
    "pattern": ["padding", "padding", "causal", "window"],
    "positions": ["none", "rotary", "relative"],
    "norm": ["post", "pre", "spelled"],
    "mixer": ["none"] * 5 + ["conv", "cumsum", "centre", "quantize", "masked conv"],
    "head": [
        "first",
        "last",
        "mean",
        "max",
        "last real",
        "wide mean",
        "weighted mean",
        "raw mean",
        "tokens",
    ],
    "opset": [11, 17, 20],
}


def draw_form(random):
    form = {each.name: random.choice(CHOICES[each.name]).item() for each in fields(Form)}
    if form["attention"] in ("multi-head", "projecting"):
        form |= {"layout": "copied sizes", "pattern": "padding", "positions": "none"}
    if form["attention"] == "op":
        form |= {"opset": 23, "layout": "copied sizes"}
    if form["attention"] in ("multi-head", "projecting", "op") and form["dims"] == "apart":
        form["dims"] = "named"  # Only an op that broadcasts shows which dims go together.
    if form["fill"] == "1e4" and (form["attention"] != "where" or form["layout"] == "tokens first"):
        form["fill"] = "1e9"  # Added to -1e4, a row's scores would be rounded by chance.
    if form["layout"] == "tokens first":
        form["positions"] = "none"
    return Form(**form)


class _Builder:
    """Values are names, and any other operand becomes a constant."""

    def __init__(self, form):
        self.form, self.nodes, self.constants = form, [], []
        self.random = np.random.default_rng(0)

    def op(self, kind, *operands, name=None, results=1, **attributes):
        by_input = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}.get(kind, 18)
        if "axes" in attributes and self.form.opset >= by_input:
            operands += (attributes.pop("axes"),)
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        names = [name or f"{kind}_{len(self.nodes)}_{index}" for index in range(results)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names if results > 1 else names[0]

    def constant(self, data):
        array = np.asarray(data)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, *shape, scale=0.1, mean=0.0):
        return self.random.normal(mean, scale, shape)

    def cast(self, x, to=TensorProto.FLOAT):
        return self.op("Cast", x, to=to)

    def swap(self, x, *order):
        return self.op("Transpose", x, perm=order)

    def sizes(self, x, *axes):
        return self.op("Gather", self.op("Shape", x), list(axes))

    def dense(self, x, rows=WIDTH, columns=WIDTH, name=None):
        weights, bias = self.weight(rows, columns, scale=rows**-0.5), self.weight(columns)
        if self.form.layout != "flat products":
            return self.op("Add", self.op("MatMul", x, weights, name=name), bias)
        product = self.op("Gemm", self.op("Reshape", x, [-1, rows]), weights, bias, name=name)
        return self.op(
            "Reshape", product, self.op("Concat", self.sizes(x, 0, 1), [columns], axis=0)
        )

    def norm(self, x):
        gain, shift = self.weight(WIDTH, mean=1), self.weight(WIDTH)
        if self.form.norm != "spelled" and self.form.opset >= 17:
            return self.op("LayerNormalization", x, gain, shift)
        mean_square = self.op("ReduceMean", self.op("Pow", x, 2.0), axes=[-1])
        unit = self.op("Div", x, self.op("Sqrt", self.op("Add", mean_square, 1e-5)))
        return self.op("Add", self.op("Mul", unit, gain), shift)

    def visible(self):
        shown = self.op("Unsqueeze", self.cast("mask", TensorProto.BOOL), axes=[1, 2])
        if self.form.pattern == "causal":
            return self.op("And", shown, self.op("Greater", self.distance, -1))
        if self.form.pattern == "window":
            return self.op("And", shown, self.op("Less", self.op("Abs", self.distance), 3))
        return shown

    def bias(self):
        fill = FILLS[self.form.fill]
        if self.form.fill == "inf":
            bias = self.op("Where", self.visible(), 0.0, fill)
        else:
            bias = self.op("Mul", self.op("Sub", 1.0, self.cast(self.visible())), fill)
        if self.form.positions == "relative":
            slopes = -(0.5 ** np.arange(1.0, HEADS + 1)).reshape(HEADS, 1, 1)
            bias = self.op(
                "Add", bias, self.op("Mul", self.op("Abs", self.cast(self.distance)), slopes)
            )
        return bias

    def rotate(self, x):
        if self.form.positions != "rotary":
            return x
        if self.form.attention == "op":
            positions = self.op("Expand", self.cast(self.steps), self.sizes("x", 0, 1))
            rates = 0.4 ** np.arange(DEPTH // 2)
            angles = self.op("Mul", self.op("Unsqueeze", positions, axes=[2]), rates)
            return self.op("RotaryEmbedding", x, self.op("Cos", angles), self.op("Sin", angles))
        steps = self.op("Unsqueeze", self.cast(self.steps), axes=[1])
        angles = self.op("Mul", steps, np.tile(0.4 ** np.arange(DEPTH // 2), 2))
        low, high = (self.op("Slice", x, [a], [a + DEPTH // 2], [3]) for a in (0, DEPTH // 2))
        turned = self.op("Concat", self.op("Neg", high), low, axis=3)
        turned = self.op("Mul", turned, self.op("Sin", angles))
        return self.op("Add", self.op("Mul", x, self.op("Cos", angles)), turned)

    def heads(self, x, count=HEADS):
        y, target = self.dense(x, columns=count * DEPTH), [0, 0, count, DEPTH]
        if self.form.layout == "read sizes":
            target = self.op("Concat", self.sizes(x, 0, 1), [-1, DEPTH], axis=0)
        return self.swap(self.op("Reshape", y, target), 0, 2, 1, 3)

    def repeat(self, x):
        if self.form.layout != "shared heads":
            return x
        wide = self.op("Expand", self.op("Unsqueeze", x, axes=[2]), [1, 1, 2, 1, 1])
        target = self.op("Concat", self.sizes(x, 0), [HEADS], self.sizes(x, 2), [DEPTH], axis=0)
        return self.op("Reshape", wide, target)

    def weigh(self, scores, bias):
        if self.form.attention == "where" and self.form.layout != "tokens first":
            wide = self.op("Expand", self.visible(), self.op("Shape", scores))
            scores = self.op("Where", wide, scores, FILLS[self.form.fill])
        else:
            scores = self.op("Add", scores, bias)
        weights = self.op("Softmax", scores, axis=-1)
        if self.form.attention == "guarded":
            return self.op("Where", self.op("IsNaN", weights), 0.0, weights)
        return weights

    def attend_tokens_first(self, x):
        """The heads are merged with the batch, as in PyTorch's MultiheadAttention."""
        x, length = self.swap(x, 1, 0, 2), self.sizes(x, 1)
        target = self.op("Concat", length, [-1, DEPTH], axis=0)
        q, k, v = (self.op("Reshape", self.dense(x), target) for _ in "qkv")
        square = self.op("Concat", self.sizes(x, 1), [HEADS], length, length, axis=0)
        merged = self.op("Concat", [-1], length, length, axis=0)
        bias = self.op("Reshape", self.op("Expand", self.bias(), square), merged)
        scores = self.op("MatMul", self.swap(q, 1, 0, 2), self.swap(k, 1, 2, 0))
        y = self.swap(self.op("MatMul", self.weigh(scores, bias), self.swap(v, 1, 0, 2)), 1, 0, 2)
        return self.swap(self.dense(self.op("Reshape", y, self.op("Shape", x))), 1, 0, 2)

    def attend(self, x):
        form = self.form
        if form.attention in ("multi-head", "projecting"):
            mask = self.cast("mask", TensorProto.INT32)
            fill = max(FILLS[form.fill], FILLS["lowest"])
            common = {"domain": "com.microsoft", "num_heads": HEADS, "mask_filter_value": fill}
            if form.attention == "projecting":
                weights, bias = self.weight(WIDTH, 3 * WIDTH, scale=0.25), self.weight(3 * WIDTH)
                return self.dense(self.op("Attention", x, weights, bias, mask, **common))
            tokens = [self.dense(x) for _ in "qkv"]
            return self.dense(self.op("MultiHeadAttention", *tokens, "", mask, **common))
        if form.layout == "tokens first":
            return self.attend_tokens_first(x)
        shared = HEADS // 2 if form.layout == "shared heads" else HEADS
        q, k, v = (
            self.rotate(self.heads(x)),
            self.rotate(self.heads(x, shared)),
            self.heads(x, shared),
        )
        if form.attention == "op":
            y = self.op(
                "Attention",
                q,
                k,
                v,
                self.op("Expand", self.bias(), self.op("Shape", self.distance)),
            )
        else:
            scores = self.op(
                "Mul", self.op("MatMul", q, self.swap(self.repeat(k), 0, 1, 3, 2)), 0.5
            )
            y = self.op("MatMul", self.weigh(scores, self.bias()), self.repeat(v))
        return self.dense(self.op("Reshape", self.swap(y, 0, 2, 1, 3), [0, 0, WIDTH]))

    def token_mask(self):
        return self.op("Unsqueeze", self.cast("mask"), axes=[2])

    def mix(self, x):
        """Each of these lets the tokens reach each other without regard for the attention."""
        mixer = self.form.mixer
        if mixer in ("conv", "masked conv"):
            x = self.op("Mul", x, self.token_mask()) if mixer == "masked conv" else x
            taps = self.weight(WIDTH, 1, 3, scale=0.5)
            x = self.op("Conv", self.swap(x, 0, 2, 1), taps, group=WIDTH, pads=[1, 1])
            return self.swap(x, 0, 2, 1)
        if mixer == "cumsum":
            return self.op("Mul", self.op("CumSum", x, 1, reverse=1), 0.2)
        if mixer == "centre":
            return self.op("Sub", x, self.op("ReduceMean", x, axes=[1]))
        if mixer == "quantize":  # Only the scale is used, as the rounded numbers may jump.
            return self.op("Mul", x, self.op("DynamicQuantizeLinear", x, results=3)[1])
        return x

    def feed_forward(self, x, layer):
        hidden = self.dense(x, columns=2 * WIDTH, name=f"hidden_{layer}")
        y = self.dense(self.op("Tanh", hidden), rows=2 * WIDTH)
        return self.mix(y) if layer else y

    def head(self, x):
        head = self.form.head
        if head in ("first", "last"):
            return self.op("Gather", x, 0 if head == "first" else -1, axis=1)
        if head == "last real":
            last = self.op("ArgMax", self.cast(self.op("Mul", "mask", self.steps)), axis=1)
            rows = self.op("Range", 0, self.op("Squeeze", self.sizes(x, 0), axes=[0]), 1)
            places = self.op("Concat", self.op("Unsqueeze", rows, axes=[1]), last, axis=1)
            return self.op("GatherND", x, places)
        if head == "max":
            shown = self.op("Where", self.cast(self.token_mask(), TensorProto.BOOL), x, -1e9)
            return self.op("ReduceMax", shown, axes=[1], keepdims=0)
        if head == "raw mean":
            return self.op("ReduceMean", x, axes=[1], keepdims=0)
        if head == "tokens":
            return x
        mask = self.op("Unsqueeze", "mask", axes=[2])
        mask = self.op("Expand", mask, self.op("Shape", x)) if head == "wide mean" else mask
        if head == "weighted mean":
            mask = self.op(
                "Mul", self.op("Unsqueeze", self.op("Add", self.steps, 1), axes=[1]), mask
            )
        return self.op("ReduceSum", self.op("Mul", x, self.cast(mask)), axes=[1], keepdims=0)

    def build(self):
        form = self.form
        self.steps = self.op("Range", 0, self.op("Squeeze", self.sizes("x", 1), axes=[0]), 1)
        self.distance = self.op("Sub", self.op("Unsqueeze", self.steps, axes=[1]), self.steps)
        x = (
            self.op("Gather", self.weight(WORDS, WIDTH, scale=1), "x")
            if form.source == "ids"
            else "x"
        )
        x = self.norm(x) if form.norm == "post" else x
        for layer in range(2):
            for block in (self.attend, lambda x, layer=layer: self.feed_forward(x, layer)):
                if form.norm == "post":
                    x = self.norm(self.op("Add", x, block(x)))
                else:
                    x = self.op("Add", x, block(self.norm(x)))
        self.op("Identity", self.head(x), name="y")
        own, mask = {"named": ("bs", "bs"), "apart": ("bs", "cd"), "static": (STATIC, STATIC)}[
            form.dims
        ]
        declare = helper.make_tensor_value_info
        source = declare("x", TensorProto.FLOAT, [*own, WIDTH])
        if form.source == "ids":
            source = declare("x", TensorProto.INT64, [*own])
        inputs = [source, declare("mask", TensorProto.INT64, [*mask])]
        result = declare("y", TensorProto.FLOAT, [None] * (3 if form.head == "tokens" else 2))
        graph = helper.make_graph(self.nodes, "masked", inputs, [result], self.constants)
        opsets = [helper.make_opsetid("", form.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def masked_model(**form):
    return _Builder(Form(**form)).build()


def masks(random):
    """Return masks by their names. The first few have the static shape."""
    batch, length = STATIC
    right = np.arange(length) < np.array([[length], *random.integers(2, 7, (batch - 1, 1))])
    found = {
        "right": right,
        "left": right[:, ::-1],
        "holes": random.random(STATIC) < 0.4,
        "full": np.ones(STATIC),
        "empty row": right * [[1], [0], [1]],
        "nothing": np.zeros(STATIC),
        "first hidden": right * (np.arange(length) > 0),
        "twos": right * random.integers(1, 3, STATIC),
        "one sequence": right[1:2],
        "one token": np.array([[1], [0]]),
        "no sequence": np.ones((0, 4)),
        "no token": np.ones((2, 0)),
    }
    return {name: np.ascontiguousarray(mask, np.int64) for name, mask in found.items()}


def feeds(source, random):
    """Return inputs by their names, with some that a model may refuse."""

    def tokens(shape):
        if source == "ids":
            return random.integers(0, WORDS, shape)
        return random.standard_normal((*shape, WIDTH)).astype(np.float32)

    found = {name: {"x": tokens(m.shape), "mask": m} for name, m in masks(random).items()}
    right = found["right"]["mask"]
    found["one mask for all"] = {"x": tokens(STATIC), "mask": right[1:2]}
    found["one text for all"] = {"x": tokens((1, STATIC[1])), "mask": right}
    found["one flag for each"] = {"x": tokens(STATIC), "mask": right[:, 3:4].copy()}
    for name, number in {"NaN": np.nan, "infinite": np.inf, "huge": 1e30, "large": 1e4}.items():
        if source == "features":
            x = tokens(STATIC)
            x[1, -1, 0] = number
            found[f"{name} padding"] = {"x": x, "mask": right}
    return found


def exposing(path, name):
    """Return a model that also gives one of its inner values."""
    model = onnx.load(path)
    model.graph.output.append(onnx.ValueInfoProto(name=name))
    return model
