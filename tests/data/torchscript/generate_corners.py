"""Writes the cases in which ONNX's nearest op does not do what torch's does.

Needs torch, which graphpass does not: python tests/data/torchscript/generate_corners.py
"""

import math
import warnings

import torch
from generate import write
from torch.nn import functional

NAN, INF = math.nan, math.inf


def nans(x):
    return (
        x.amax(1),
        x.min(),
        x.argmax(1),
        x.min(0),
        x.sign(),
        functional.max_pool1d(x, 2),
        x[:, :0].mean(1),
        x.var(1, correction=7),
        x.double().log_softmax(0),
        x**0.5,
    )


def division(x, y):
    return x // y, x % y, torch.lerp(x, y, 1.0)


def integers(big, unsigned, signed):
    return (
        big.sum(),
        big.sum(1, keepdim=True),
        big**3,
        signed // 3,
        signed**signed,
        unsigned + signed,
        unsigned < signed,
        torch.maximum(unsigned, signed),
        -unsigned,
        unsigned * 0.5,
    )


def halves(x):
    return x * 1e5, (x * 1000) / 1e5, functional.rms_norm(x, (4,)), (x * 20000).std(), x[0, 0] * 2.5


def constants(x):
    return x * torch.tensor([[2.5]]), x.sum() * 0.25, x.sum() * DOUBLE


def windows(x, weight, bias):
    return (
        functional.max_pool2d(x[0], 2),
        functional.avg_pool2d(x[0], 2),
        functional.conv_transpose2d(x, weight, bias, padding=1, output_padding=2, dilation=3),
    )


def resizing(x):
    image = x[..., None, :]
    return (
        functional.interpolate(x, scale_factor=2.1),
        functional.interpolate(x[..., :14], size=46),
        functional.interpolate(x, size=11, mode="nearest-exact"),
        functional.interpolate(x, scale_factor=2.1, mode="linear"),
        functional.interpolate(image, scale_factor=2.01),
        functional.interpolate(image, scale_factor=1.7, mode="bicubic"),
    )


def masked_attention(x, mask):
    return functional.scaled_dot_product_attention(x, x.flip(-1).relu()[:1], x[:1], mask)


def python_values(x):
    source = x * 2
    source.to(x.dtype, copy=True).add_(1)
    if "{}d".format(x.dim()) == "1d" and str([x.dim(), 2]) == "[1, 2]":  # noqa: UP032
        source = source + 10
    return source


DOUBLE = torch.tensor(0.5, dtype=torch.float64)

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    t, r = torch.tensor, torch.randn
    special = t([[1, NAN, 2, 3], [NAN, 1, -INF, -INF], [4, -2, 0, 1]])
    write("nans.trace", nans, (special,))
    write("division.trace", division, (t([1, 6, 1e8, 5, -3, 2]), t([0.1, 0.2, 7, INF, 2, 0])))
    big = t([[2**53, 1], [2**62 + 1, -7]])
    small = t([200, 1, 9], dtype=torch.uint8), t([100, -128, -1], dtype=torch.int8)
    write("integers.trace", integers, (big, *small))
    write("halves.trace", halves, ((r(2, 4) / 50).half(),))
    write("constants.trace", constants, (r(3),))
    write("windows.trace", windows, (r(1, 2, 4, 4), r(2, 1, 2, 2), r(1)))
    write("resizing.trace", resizing, (r(1, 1, 30),))
    queries = r(2, 1, 2, 4).index_put_((t(1), t(0), t(0), t(0)), t(NAN))
    write("masked_attention.trace", masked_attention, (queries, t([[1, 0], [0, 0]]).bool()))
    write("python_values.script", python_values, (r(3),))
