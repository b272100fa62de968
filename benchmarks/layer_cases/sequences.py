"""Single attentions, matmuls, norms and gates."""

from __future__ import annotations

from layer_cases.net import Net, Value
from layer_cases.sizes import TOKENS, WIDTHS, Draw, spell

_HEADS = ((1, 64), (2, 32), (3, 64), (4, 16), (4, 32), (6, 64), (8, 40), (8, 64), (9, 64))
_WIDE_HEADS = ((12, 26), (12, 32), (12, 64), (16, 64), (16, 80), (8, 128), (32, 128), (1, 512))
_SHORT_ROWS = (2, 2, 3, 4, 5, 7, 10, 16, 17, 21, 32, 49)
_LONG_ROWS = (64, 80, 96, 128, 197, 256, 384, 512, 768, 1000, 1024, 2048, 4096, 5000)


def attend(net: Net, query: Value, key: Value, value: Value, mask: Value | None = None) -> Value:
    """Each operand has the dims batch, heads, tokens and depth."""
    scores = net.matmul(query, net.transpose(key, 0, 1, 3, 2))
    scores = net.op("Mul", scores, net.floats(query.shape[-1] ** -0.5))
    if mask:
        scores = net.op("Add", scores, mask)
    return net.matmul(net.op("Softmax", scores, axis=-1), value)


def _attention(net: Net, draw: Draw, queries: int, keys: int) -> str:
    batch, (heads, depth) = draw.batch(), draw.of(*_HEADS, *_WIDE_HEADS)
    is_interleaved = queries > 1 and draw.one_in(2)

    def operand(count: int, dim: str) -> Value:
        if not is_interleaved:
            return net.input((batch, heads, count, depth), draw.dynamic("batch", None, dim))
        x = net.input((batch, count, heads * depth), draw.dynamic("batch", dim))
        return net.transpose(net.reshape(x, 0, 0, heads, depth), 0, 2, 1, 3)

    operands = operand(queries, "queries"), operand(keys, "keys"), operand(keys, "keys")
    masking, mask = draw.of("unmasked", "padded", "masked"), None
    if masking == "padded":
        mask = net.input((batch, 1, 1, keys), draw.dynamic("batch", None, None, "keys"))
    elif masking == "masked":
        mask = net.input((batch, 1, queries, keys), draw.dynamic("batch", None, "queries", "keys"))
    y = attend(net, *operands, mask)
    if is_interleaved:
        y = net.reshape(net.transpose(y, 0, 2, 1, 3), 0, 0, heads * depth)
    net.output(y)
    name = f"b{batch}-h{heads}-q{queries}-k{keys}-d{depth}-{masking}"
    return f"{name}-interleaved" if is_interleaved else name


def attention(net: Net, draw: Draw) -> str:
    queries = draw.along(*(count for count in TOKENS if count > 1))
    return _attention(net, draw, queries, draw.of(queries, queries, draw.of(*TOKENS)))


def decoding(net: Net, draw: Draw) -> str:
    """One query attends to a cache."""
    return _attention(net, draw, 1, draw.along(7, 64, 100, 256, 448, 1024, 1500, 4096, 8192, 32768))


def matmul(net: Net, draw: Draw) -> str:
    depth = draw.of(*WIDTHS, 3, 13, 100, 300, 784, 3072, 4096)
    width = draw.of(
        depth, 3 * depth, 4 * depth, draw.of(*WIDTHS), draw.of(1, 2, 10, 91, 1000, 5003)
    )
    count = draw.along(1, 1, *TOKENS)
    if draw.one_in(3):
        x = net.input((count, depth), draw.dynamic("batch"))
    else:
        x = draw.tokens(net, count, depth)
    after = draw.of("nobias", "bias", "bias", "residual", "relu", "gelu", "silu", "tanh")
    if after in ("nobias", "bias"):
        net.output(net.linear(x, width, bias=after == "bias"))
    elif after == "residual":
        names = ("batch", "tokens")[: len(x.shape) - 1]
        skip = net.input((*x.shape[:-1], width), draw.dynamic(*names))
        net.output(net.op("Add", net.linear(x, width), skip))
    else:
        net.output(net.linear(x, width, after))
    return f"{spell(x.shape)}-to{width}-{after}"


def rows(net: Net, draw: Draw) -> str:
    length = draw.along(*_SHORT_ROWS, *_LONG_ROWS)
    x = draw.tokens(net, draw.of(*TOKENS, 8400), length)
    form = draw.of("softmax", "logsoftmax", "layernorm", "addnorm", "spellednorm", "rmsnorm", "l2")
    if form == "softmax":
        y = net.op("Softmax", net.op("Mul", x, net.floats(0.7)), axis=-1)
    elif form == "logsoftmax":
        y = net.op("LogSoftmax", net.op("Add", x, net.weight(length)), axis=-1)
    elif form == "layernorm":
        y = net.layer_norm(x)
    elif form == "addnorm":
        y = net.layer_norm(net.op("Add", x, net.input(x.shape, draw.dynamic("batch", "tokens"))))
    elif form == "spellednorm":
        centred = net.op("Sub", x, net.row_mean(x))
        y = net.op("Add", rms_norm(net, centred), net.weight(length))
    elif form == "rmsnorm":
        y = rms_norm(net, x)
    else:
        norm = net.op("ReduceL2", x, shape=(*x.shape[:-1], 1), axes=[-1])
        y = net.op("Div", x, net.op("Clip", norm, net.floats(1e-12)))
    net.output(y)
    return f"{spell(x.shape)}-{form}"


def rms_norm(net: Net, x: Value) -> Value:
    square = net.row_mean(net.op("Pow", x, net.floats(2)))
    root = net.op("Sqrt", net.op("Add", square, net.floats(1e-5)))
    return net.op("Mul", net.op("Div", x, root), net.gain(x.shape[-1]))


def map_norm(net: Net, draw: Draw) -> str:
    """A norm or a softmax of an image, whose rows are its maps or run across its channels."""
    sizes = draw.map(least=2)
    form = draw.of("instancenorm", "batchnorm", "softmax")
    channels = draw.of(2, 19, 21, 80) if form == "softmax" else draw.channels(sizes[0])
    x = draw.image(net, channels, sizes)
    if form == "softmax":
        net.output(net.op("Softmax", x, axis=1))
        return f"{spell(x.shape)}-{form}"
    if form == "batchnorm":
        y = net.batch_norm(x)
    else:
        y = net.op(
            "InstanceNormalization", x, net.gain(channels), net.weight(channels), shape=x.shape
        )
    activation = draw.of("relu", "leaky", "silu")
    net.output(net.activate(y, activation))
    return f"{spell(x.shape)}-{form}-{activation}"


def gate(net: Net, draw: Draw) -> str:
    """With dynamic dims, nothing tells which dims of the gate will be 1."""
    form = draw.of("channel", "channel", "position", "token", "feature", "whole")
    if form in ("channel", "position"):
        sizes = draw.map()
        x = draw.image(net, draw.channels(sizes[0]), sizes)
        shape = (*x.shape[:2], 1, 1) if form == "channel" else (x.shape[0], 1, *sizes)
    else:
        x = draw.tokens(net, draw.of(*TOKENS), draw.of(*WIDTHS, 2, 3, 4))
        batch, tokens, width = x.shape
        shape = {"token": (batch, tokens, 1), "feature": (batch, 1, width), "whole": x.shape}[form]
    opening = net.input(shape, draw.dynamic("batch", *(f"gate{n}" for n in range(1, len(shape)))))
    activation = draw.of("sigmoid", "sigmoid", "hardsigmoid", "silu", "tanh")
    y = net.op("Mul", x, net.activate(opening, activation))
    after = draw.of("alone", "residual", "relu")
    if after == "residual":
        y = net.op("Add", y, x)
    elif after == "relu":
        y = net.activate(y, "relu")
    net.output(y)
    return f"{spell(x.shape)}-by{spell(shape)}-{activation}-{after}"
