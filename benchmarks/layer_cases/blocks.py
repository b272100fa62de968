"""Small networks of the blocks that well-known architectures are made of."""

from __future__ import annotations

from layer_cases.net import Net, Value
from layer_cases.sequences import attend, rms_norm
from layer_cases.sizes import TOKENS, Draw, spell


def _stage(net: Net, draw: Draw, *stages: tuple[int, int]) -> Value:
    """Return the input of one of these stages, each given as channels and a side."""
    channels, side = draw.of(*stages)
    return draw.image(net, channels, (side, side))


def residual(net: Net, draw: Draw) -> str:
    x = y = _stage(net, draw, (16, 32), (32, 16), (64, 8), (64, 56), (128, 28), (256, 14), (512, 7))
    stride = draw.of(1, 2)
    channels = x.shape[1] * stride
    for step in (stride, 1):
        branch = net.conv(net.conv(y, channels, 3, "relu", stride=step), channels, 3)
        skip = y if step == 1 else net.conv(y, channels, stride=step)
        y = net.activate(net.op("Add", branch, skip), "relu")
    net.output(y)
    return f"{spell(x.shape)}-s{stride}"


def bottleneck(net: Net, draw: Draw) -> str:
    x = y = _stage(net, draw, (64, 32), (256, 56), (512, 28), (1024, 14), (2048, 7), (256, 8))
    channels, groups = x.shape[1], draw.of(1, 1, 32)
    inner = channels // (4 if groups == 1 else 2)
    for _ in range(2):
        branch = net.conv(net.conv(y, inner, 1, "relu"), inner, 3, "relu", groups=groups)
        y = net.activate(net.op("Add", net.conv(branch, channels), y), "relu")
    net.output(y)
    return f"{spell(x.shape)}-g{groups}"


def inverted_residual(net: Net, draw: Draw) -> str:
    x = y = _stage(net, draw, (16, 112), (24, 56), (40, 28), (80, 14), (112, 14), (160, 7), (32, 4))
    channels, window, stride = x.shape[1], draw.of(3, 5), draw.of(1, 1, 2)
    inner = channels * draw.of(3, 4, 6)
    activation, gate = draw.of(("relu6", ""), ("hardswish", "hardsigmoid"), ("silu", "sigmoid"))
    for step in (stride, 1):
        wide = net.conv(y, inner, 1, activation)
        wide = net.conv(wide, inner, window, activation, stride=step, groups=inner)
        if gate:
            squeezed = net.conv(net.global_pool(wide), inner // 4, 1, "relu")
            wide = net.op("Mul", net.conv(squeezed, inner, 1, gate), wide)
        branch = net.conv(wide, channels)
        y = net.op("Add", branch, y) if step == 1 else branch
    net.output(y)
    return f"{spell(x.shape)}-via{inner}-k{window}-s{stride}-{activation}{'-se' if gate else ''}"


def convnext(net: Net, draw: Draw) -> str:
    x = y = _stage(net, draw, (40, 56), (96, 56), (80, 28), (192, 28), (384, 14), (768, 7))
    channels = x.shape[1]
    for _ in range(2):
        mixed = net.transpose(net.conv(y, channels, 7, groups=channels), 0, 2, 3, 1)
        wide = net.linear(net.layer_norm(mixed), 4 * channels, "gelu")
        scaled = net.op("Mul", net.weight(channels), net.linear(wide, channels))
        y = net.op("Add", y, net.transpose(scaled, 0, 3, 1, 2))
    net.output(y)
    return spell(x.shape)


def dense_block(net: Net, draw: Draw) -> str:
    x = _stage(net, draw, (24, 32), (64, 56), (128, 28), (256, 14), (512, 7))
    growth, parts = draw.of(12, 32), [x]
    for _ in range(4):
        joined = net.activate(net.batch_norm(net.concat(parts)), "relu")
        parts.append(net.conv(net.conv(joined, 4 * growth, 1, "relu"), growth, 3))
    joined = net.activate(net.batch_norm(net.concat(parts)), "relu")
    net.output(net.pool("AveragePool", net.conv(joined, joined.shape[1] // 2), 2, 2))
    return f"{spell(x.shape)}-growth{growth}"


def inception(net: Net, draw: Draw) -> str:
    x = _stage(net, draw, (192, 28), (288, 35), (480, 14), (768, 17), (832, 7))
    unit, is_factored = x.shape[1] // 12, draw.one_in(2)
    far = net.conv(x, unit, 1, "relu")
    for window in ((1, 7), (7, 1)) if is_factored else ((5, 5),):
        far = net.conv(far, 2 * unit, window, "relu")
    near = net.conv(net.conv(x, 4 * unit, 1, "relu"), 6 * unit, 3, "relu")
    pooled = net.pool("AveragePool" if is_factored else "MaxPool", x, 3, 1)
    branches = net.conv(x, 4 * unit, 1, "relu"), near, far, net.conv(pooled, 2 * unit, 1, "relu")
    net.output(net.concat(branches))
    return f"{spell(x.shape)}-{'k1x7' if is_factored else 'k5x5'}"


def unet(net: Net, draw: Draw) -> str:
    x = y = _stage(net, draw, (1, 32), (3, 64), (1, 96), (3, 128), (3, 256))
    base, upward = draw.of(8, 16, 32), draw.of("transposed", "nearest", "linear")

    def twice(value: Value, channels: int) -> Value:
        return net.conv(net.conv(value, channels, 3, "relu"), channels, 3, "relu")

    skips = []
    for channels in (base, 2 * base):
        skips.append(twice(y, channels))
        y = net.pool("MaxPool", skips[-1], 2, 2)
    y = twice(y, 4 * base)
    for skip in reversed(skips):
        if upward == "transposed":
            y = net.conv_transpose(y, skip.shape[1], 2, 2)
        else:
            y = net.upsample(y, upward)
        y = twice(net.concat([skip, y]), skip.shape[1])
    net.output(net.conv(y, 1, 1, "sigmoid"))
    return f"{spell(x.shape)}-base{base}-{upward}"


def fpn(net: Net, draw: Draw) -> str:
    batch, side = draw.batch(), draw.of(28, 40, 56, 80)
    channels, width = draw.of(24, 40, 64, 128), draw.of(24, 64, 96, 256)
    above = None
    for level in (2, 1, 0):
        shape = (batch, channels << level, side >> level, side >> level)
        dims = draw.dynamic("batch", None, f"height{level}", f"width{level}")
        lateral = net.conv(net.input(shape, dims), width)
        above = net.op("Add", lateral, net.upsample(above)) if above else lateral
        net.output(net.conv(above, width, 3))
    return f"{spell(shape)}-to{width}"


def csp(net: Net, draw: Draw) -> str:
    """A stage of a one-stage detector. The last one ends in a pyramid of poolings."""
    x = _stage(net, draw, (16, 320), (32, 160), (64, 80), (128, 40), (128, 26), (48, 52), (256, 20))
    half = x.shape[1]
    parts = net.split(net.conv(net.conv(x, 2 * half, 3, "silu", stride=2), 2 * half, 1, "silu"), 2)
    branch = net.conv(net.conv(parts[1], half, 3, "silu"), half, 3, "silu")
    y = net.conv(net.concat([*parts, net.op("Add", parts[1], branch)]), 2 * half, 1, "silu")
    if x.shape[2] > 52:
        net.output(y)
        return spell(x.shape)
    pyramid = [net.conv(y, half, 1, "silu")]
    for _ in range(3):
        pyramid.append(net.pool("MaxPool", pyramid[-1], 5, 1))
    net.output(net.conv(net.concat(pyramid), 2 * half, 1, "silu"))
    return f"{spell(x.shape)}-sppf"


def shufflenet(net: Net, draw: Draw) -> str:
    channels, side = draw.of((48, 28), (116, 28), (232, 14), (464, 7), (176, 28), (352, 14))
    x = y = net.input((draw.batch(), channels, side, side), draw.dynamic("batch"))
    half = channels // 2
    for _ in range(3):
        kept, branch = net.split(y, 2)
        branch = net.conv(net.conv(branch, half, 1, "relu"), half, 3, groups=half)
        joined = net.concat([kept, net.conv(branch, half, 1, "relu")])
        shuffled = net.transpose(net.reshape(joined, 0, 2, half, side, side), 0, 2, 1, 3, 4)
        y = net.reshape(shuffled, 0, channels, side, side)
    net.output(y)
    return spell(x.shape)


def dcgan(net: Net, draw: Draw) -> str:
    base, is_generator = draw.of(16, 32, 64), draw.one_in(2)
    if is_generator:
        x = draw.image(net, 100, (1, 1))
        y = net.activate(net.batch_norm(net.conv_transpose(x, 4 * base, 4, 1)), "relu")
        for channels in (2 * base, base):
            y = net.activate(net.batch_norm(net.conv_transpose(y, channels, 4, 2)), "relu")
        net.output(net.conv_transpose(y, 3, 4, 2, "tanh"))
    else:
        x = y = draw.image(net, 3, (32, 32))
        for channels in (base, 2 * base, 4 * base):
            y = net.conv(y, channels, 4, "leaky", stride=2)
        net.output(net.conv(y, 1, 4, "sigmoid", padding="valid"))
    return f"{spell(x.shape)}-base{base}-{'generator' if is_generator else 'discriminator'}"


def tcn(net: Net, draw: Draw) -> str:
    channels, window = draw.of(25, 32, 64, 128, 150), draw.of(2, 3, 7)
    x = y = draw.image(net, channels, (draw.of(24, 100, 400, 784, 4000),))
    for dilation in (1, 2, 4, 8):
        branch = y
        for _ in range(2):
            branch = net.conv(branch, channels, window, "relu", dilation=dilation, padding="causal")
        y = net.activate(net.op("Add", branch, y), "relu")
    net.output(y)
    return f"{spell(x.shape)}-k{window}"


def textcnn(net: Net, draw: Draw) -> str:
    width, filters = draw.of(50, 128, 300), draw.of(100, 128)
    shape = (draw.batch(), 1, draw.of(20, 56, 200), width)
    x = net.input(shape, draw.dynamic("batch", None, "length"))
    maps = (net.conv(x, filters, (n, width), "relu", padding="valid") for n in (3, 4, 5))
    features = net.concat([net.global_pool(each, "GlobalMaxPool") for each in maps])
    net.output(net.linear(net.reshape(features, 0, -1), 2))
    return f"{spell(x.shape)}-to{filters}"


def mlp(net: Net, draw: Draw) -> str:
    shape = (draw.of(1, draw.batch(), 256, 1000), draw.of(4, 13, 30, 128, 784))
    x = y = net.input(shape, draw.dynamic("batch"))
    width, activation = draw.of(32, 64, 100, 256, 1024), draw.of("relu", "relu", "tanh", "gelu")
    for _ in range(3):
        y = net.linear(y, width, activation)
    net.output(net.op("Softmax", net.linear(y, draw.of(2, 10)), axis=-1))
    return f"{spell(x.shape)}-via{width}-{activation}"


def transformer(net: Net, draw: Draw) -> str:
    heads, depth = draw.of((2, 64), (4, 32), (3, 64), (12, 32), (8, 64), (12, 64))
    width, is_gated = heads * depth, draw.one_in(3)
    x = draw.tokens(net, draw.of(*TOKENS), width)

    def norm(value: Value) -> Value:
        return rms_norm(net, value) if is_gated else net.layer_norm(value)

    def project(value: Value) -> Value:
        projected = net.linear(value, width, bias=not is_gated)
        return net.transpose(net.reshape(projected, 0, 0, heads, depth), 0, 2, 1, 3)

    normed = norm(x)
    mixed = attend(net, project(normed), project(normed), project(normed))
    merged = net.reshape(net.transpose(mixed, 0, 2, 1, 3), 0, 0, width)
    y = net.op("Add", x, net.linear(merged, width, bias=not is_gated))
    normed = norm(y)
    if is_gated:
        opening = net.linear(normed, 3 * width, "silu", bias=False)
        wide = net.op("Mul", opening, net.linear(normed, 3 * width, bias=False))
    else:
        wide = net.linear(normed, 4 * width, "gelu")
    net.output(net.op("Add", y, net.linear(wide, width, bias=not is_gated)))
    return f"{spell(x.shape)}-h{heads}-{'swiglu' if is_gated else 'gelu'}"
