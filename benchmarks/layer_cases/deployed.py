"""The layers of decoders, and of models that a quantizer or onnxruntime's optimizer has made."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from layer_cases.net import Net, Value
from layer_cases.sizes import TOKENS, WIDTHS, Draw, spell

_SHARED_HEADS = ((9, 3, 64), (14, 2, 64), (32, 8, 64), (16, 16, 96), (8, 1, 256), (12, 2, 128))
"""Each has the heads of the query, those of the key and the value, and their width."""


def _tokens_and_width(net: Net, draw: Draw) -> tuple[Value, int]:
    depth = draw.of(*WIDTHS[4:], 896, 3072)
    x = net.input((1, draw.along(1, 1, 1, *TOKENS), depth), draw.dynamic("batch", "tokens"))
    return x, draw.of(depth, depth // 4, 3 * depth, 4 * depth, 5003)


def halves(net: Net, draw: Draw) -> str:
    """A matrix of float32 holds only numbers of 16 bits."""
    x, width = _tokens_and_width(net, draw)
    narrow = draw.of(ir.DataType.FLOAT16, ir.DataType.BFLOAT16).numpy()
    net.output(net.matmul(x, net.weight(x.shape[-1], width, through=narrow)))
    return f"{spell(x.shape)}-to{width}-{narrow}"


def blockwise(net: Net, draw: Draw) -> str:
    x, width = _tokens_and_width(net, draw)
    bits, block, accuracy = draw.of(4, 4, 8), draw.of(16, 32, 32, 64, 128), draw.of(0, 4, 4)
    depth, blocks = x.shape[-1], -(-x.shape[-1] // block)
    operands = net.bytes(width, blocks, block * bits // 8), net.weight(width, blocks)
    sizes = {"K": depth, "N": width, "bits": bits, "block_size": block, "accuracy_level": accuracy}
    net.output(net.product("com.microsoft.MatMulNBits", x, *operands, width=width, **sizes))
    return f"{spell(x.shape)}-to{width}-{bits}bits-block{block}-level{accuracy}"


def _quantized(net: Net, x: Value) -> list[Value]:
    return net.results("DynamicQuantizeLinear", x, shapes=[x.shape, (), ()])


def _scaled(net: Net, sums: Value, step: Value) -> Value:
    return net.op("Mul", net.op("Cast", sums, to=1), net.op("Mul", step, net.floats(1e-3)))


def integer_matmul(net: Net, draw: Draw) -> str:
    x, width = _tokens_and_width(net, draw)
    dtype, bits = draw.of(("int8", 7), ("int8", 8), ("uint8", 8))
    items, step, zero = _quantized(net, x)
    weights = net.bytes(x.shape[-1], width, dtype=dtype, bits=bits)
    sums = net.product("MatMulInteger", items, weights, zero, width=width)
    after = draw.of("linear", "relu", "gelu")
    net.output(net.activate(net.op("Add", _scaled(net, sums, step), net.weight(width)), after))
    return f"{spell(x.shape)}-to{width}-{dtype}-{bits}bits-{after}"


def integer_conv(net: Net, draw: Draw) -> str:
    sizes, window, stride = draw.map(), draw.of(1, 3, 3), draw.of(1, 1, 2)
    x, filters = draw.image(net, draw.channels(sizes[0]), sizes), draw.channels(sizes[0])
    items, step, zero = _quantized(net, x)
    weights = net.bytes(filters, x.shape[1], window, window)
    shape = (x.shape[0], filters, *((size - 1) // stride + 1 for size in sizes))
    how = {"pads": [window // 2] * 4, "strides": [stride] * 2}
    sums = net.op("ConvInteger", items, weights, zero, shape=shape, **how)
    net.multiply(int(np.prod(shape)) * x.shape[1] * window**2)
    net.output(net.activate(_scaled(net, sums, step), after := draw.activation()))
    return f"{spell(x.shape)}-to{filters}-k{window}-s{stride}-{after}"


def rotary(net: Net, draw: Draw) -> str:
    heads, _, width = draw.of(*_SHARED_HEADS)
    count = draw.along(1, 1, *TOKENS)
    x = net.input((1, count, heads, width), draw.dynamic("batch", "tokens"))
    cos, sin = (net.input((count, width), draw.dynamic("tokens")) for _ in range(2))
    x = net.transpose(x, 0, 2, 1, 3)
    first, second = net.split(x, 2, axis=3)
    turned = net.concat([net.op("Neg", second), first], axis=3)
    net.output(net.op("Add", net.op("Mul", x, cos), net.op("Mul", turned, sin)))
    return spell(x.shape)


def group_query(net: Net, draw: Draw) -> str:
    heads, shared, width = draw.of(*_SHARED_HEADS)
    total = draw.along(1, 16, 64, 256, 1024, 4096)
    new = draw.of(1, 1, total)
    x = net.input((1, new, (heads + 2 * shared) * width))
    past = [net.input((1, shared, total - new, width)) for _ in range(2)]
    lengths = net.constant(np.array([total - 1], np.int32)), net.constant(np.array(total, np.int32))
    angles = net.weight(total, width // 2), net.weight(total, width // 2)
    shapes = [(1, new, heads * width), *[(1, shared, total, width)] * 2]
    operands = x, Value("", ()), Value("", ()), *past, *lengths, *angles
    how = {"num_heads": heads, "kv_num_heads": shared, "do_rotary": 1}
    net.output(*net.results("com.microsoft.GroupQueryAttention", *operands, shapes=shapes, **how))
    net.multiply(2 * heads * new * total * width)
    return f"h{heads}-of{shared}-q{new}-k{total}-d{width}"


def self_attention(net: Net, draw: Draw) -> str:
    heads, depth = draw.of((2, 128), (4, 256), (12, 384), (12, 768), (16, 1024))
    x = draw.tokens(net, draw.along(*TOKENS), depth)
    operands = net.weight(depth, 3 * depth, deviation=depth**-0.5), net.weight(3 * depth)
    net.output(net.op("com.microsoft.Attention", x, *operands, shape=x.shape, num_heads=heads))
    net.multiply(int(np.prod(x.shape)) * (3 * depth + 2 * x.shape[1]))
    return f"{spell(x.shape)}-h{heads}"


def multi_head(net: Net, draw: Draw) -> str:
    heads, depth = draw.of((2, 128), (4, 256), (12, 384), (12, 768), (16, 1024))
    keys = draw.along(*TOKENS)
    counts = draw.of(1, keys, keys), keys, keys
    operands = [net.input((1, count, depth), draw.dynamic("batch")) for count in counts]
    operands += draw.of([], [net.weight(3 * depth)])
    shape = operands[0].shape
    net.output(net.op("com.microsoft.MultiHeadAttention", *operands, shape=shape, num_heads=heads))
    net.multiply(2 * counts[0] * keys * depth)
    return f"h{heads}-q{counts[0]}-k{keys}-d{depth // heads}"


def skip_norm(net: Net, draw: Draw) -> str:
    x = draw.tokens(net, draw.along(*TOKENS), draw.of(*WIDTHS))
    skip, form = net.input(x.shape, draw.dynamic("batch", "tokens")), draw.of("", "Simplified")
    gain = net.gain(x.shape[-1])
    net.output(net.op(f"com.microsoft.Skip{form}LayerNormalization", x, skip, gain))
    return f"{spell(x.shape)}-{form.lower() or 'centred'}"
