"""Single convolutions, each with the activation that follows it."""

from __future__ import annotations

from layer_cases.net import Net, Shape, Value
from layer_cases.sizes import LENGTHS, Draw, spell


def _layer(
    net: Net,
    draw: Draw,
    x: Value,
    filters: int,
    window: Shape,
    *,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    padding: str = "same",
) -> str:
    activation = draw.activation()
    y = net.conv(
        x,
        filters,
        window,
        activation,
        stride=stride,
        dilation=dilation,
        groups=groups,
        padding=padding,
    )
    net.output(y)
    steps = {"s": stride, "d": dilation, "g": groups}
    words = [f"{letter}{step}" for letter, step in steps.items() if step > 1]
    if padding != "same":
        words.append(padding)
    return "-".join([spell(x.shape), f"to{filters}", f"k{spell(window)}", *words, activation])


def _feature_map(net: Net, draw: Draw, least: int = 1) -> Value:
    sizes = draw.map(least)
    return draw.image(net, draw.channels(sizes[0]), sizes)


def _filters(draw: Draw, x: Value) -> int:
    return draw.of(x.shape[1], draw.channels(x.shape[2]))


def dense(net: Net, draw: Draw) -> str:
    x = _feature_map(net, draw)
    window = draw.of(*[(3, 3)] * 10, (5, 5), (5, 5), (7, 7), (1, 7), (7, 1), (1, 3))
    is_valid = draw.one_in(8) and min(x.shape[2:]) >= max(window)
    return _layer(net, draw, x, _filters(draw, x), window, padding="valid" if is_valid else "same")


def one_by_one(net: Net, draw: Draw) -> str:
    x = _feature_map(net, draw)
    return _layer(net, draw, x, draw.channels(x.shape[2]), (1, 1))


def depthwise(net: Net, draw: Draw) -> str:
    x = _feature_map(net, draw)
    window, channels = draw.of(3, 3, 3, 5, 5, 7), x.shape[1]
    filters = channels * (2 if draw.one_in(12) else 1)
    return _layer(net, draw, x, filters, (window, window), stride=draw.of(1, 1, 2), groups=channels)


def grouped(net: Net, draw: Draw) -> str:
    groups, width = draw.of(2, 3, 4, 8, 16, 32, 32), draw.of(2, 4, 4, 8, 8, 16, 20, 24, 48)
    x = draw.image(net, groups * width, draw.map(4))
    window, stride = draw.of((3, 1), (3, 1), (3, 2), (1, 1))
    return _layer(net, draw, x, groups * width, (window, window), stride=stride, groups=groups)


def dilated(net: Net, draw: Draw) -> str:
    x = _feature_map(net, draw, least=13)
    dilation = draw.of(2, 2, 3, 4, 6, 12, 18)
    if draw.one_in(4):
        return _layer(net, draw, x, x.shape[1], (3, 3), dilation=dilation, groups=x.shape[1])
    return _layer(net, draw, x, _filters(draw, x), (3, 3), dilation=dilation)


def strided(net: Net, draw: Draw) -> str:
    x = _feature_map(net, draw, least=2)
    window = draw.of(3, 3, 3, 1, 2, 4, 5)
    filters = draw.of(2 * x.shape[1], _filters(draw, x))
    return _layer(net, draw, x, filters, (window, window), stride=2)


def stem(net: Net, draw: Draw) -> str:
    """The first layer of a network, which may cut the image into patches."""
    side = draw.of(28, 32, 96, 128, 224, 224, 299, 320, 416, 512, 640, 640)
    x = draw.image(net, draw.of(1, 3, 3, 3, 4), (side, side))
    window, stride = draw.of((3, 1), (3, 2), (3, 2), (5, 1), (6, 2), (7, 2), (4, 4), (16, 16))
    if window == stride:
        filters = draw.of(96, 192, 384, 768)
        return _layer(net, draw, x, filters, (window, window), stride=stride, padding="valid")
    return _layer(net, draw, x, draw.of(8, 16, 24, 32, 64), (window, window), stride=stride)


def head(net: Net, draw: Draw) -> str:
    """The last layer of a network, which gives a mask, an image or a few classes."""
    x = _feature_map(net, draw, least=20)
    window = draw.of(1, 3)
    return _layer(net, draw, x, draw.of(1, 2, 3, 4, 19, 21), (window, window))


def transposed(net: Net, draw: Draw) -> str:
    if draw.one_in(3):
        x = draw.image(net, draw.of(32, 64, 128, 256, 512), (draw.of(*LENGTHS),))
        window, stride = draw.of((16, 8), (8, 4), (4, 2), (10, 5), (3, 2))
    else:
        x = _feature_map(net, draw)
        window, stride = draw.of((2, 2), (2, 2), (4, 2), (4, 2), (3, 2))
    filters = draw.of(x.shape[1], x.shape[1] // 2, x.shape[1] // 2, draw.of(1, 3))
    activation = draw.activation()
    net.output(net.conv_transpose(x, filters, window, stride, activation))
    taps = spell((window,) * (len(x.shape) - 2))
    return f"{spell(x.shape)}-to{filters}-k{taps}-s{stride}-{activation}"


def one_dimensional(net: Net, draw: Draw) -> str:
    length = draw.along(*LENGTHS)
    channels = draw.of(32, 64, 80, 128, 129, 192, 256, 384, 512, 37)
    form = draw.of("plain", "plain", "dilated", "dilated", "strided", "depthwise", "waveform")
    if form == "waveform":
        window, stride = draw.of((10, 5), (7, 1), (251, 10), (256, 128))
        x = draw.image(net, 1, (draw.of(512, 4000, 16000, 48000),))
        return _layer(net, draw, x, channels, (window,), stride=stride, padding="valid")
    x = draw.image(net, channels, (length,))
    if form == "depthwise":
        return _layer(net, draw, x, channels, (draw.of(3, 5, 7, 15, 31),), groups=channels)
    if form == "dilated":
        window, dilation = draw.of(3, 3, 7, 11), draw.of(2, 3, 5, 16, 64)
        padding = draw.of("same", "causal")
        return _layer(net, draw, x, channels, (window,), dilation=dilation, padding=padding)
    filters = draw.of(channels, 2 * channels, 64)
    stride = 2 if form == "strided" else 1
    return _layer(net, draw, x, filters, (draw.of(1, 3, 3, 5, 7, 9),), stride=stride)


def full_width(net: Net, draw: Draw) -> str:
    """The window is as wide as the image: over words, over frequencies, or as a classifier."""
    form = draw.of("words", "words", "classifier", "depthwise")
    if form == "words":
        width = draw.of(40, 50, 64, 100, 128, 300)
        shape = (draw.batch(), 1, draw.of(16, 50, 128, 400), width)
        x = net.input(shape, draw.dynamic("batch", None, "length"))
        window = (draw.of(2, 3, 4, 5), width)
        return _layer(net, draw, x, draw.of(64, 100, 128, 256), window, padding="valid")
    side, channels = draw.of(3, 4, 5, 6, 7), draw.of(16, 64, 128, 256, 512)
    x = draw.image(net, channels, (side, side))
    if form == "depthwise":
        return _layer(net, draw, x, channels, (side, side), groups=channels, padding="valid")
    return _layer(net, draw, x, draw.of(1, 10, 120, 512), (side, side), padding="valid")
