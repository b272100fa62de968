"""Stores the gradients that torch's autograd gives for the sample models. Needs torch."""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch.nn import functional

HERE = Path(__file__).parent
SAMPLES = HERE.parents[2] / "samples"


def step(gates, c):
    i, f, g, o = gates.chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def lstm_cell(x, h, c, w_ih, w_hh, b_ih, b_hh):
    return step(x @ w_ih + b_ih + h @ w_hh + b_hh, c)


def lstm(x, h0, c0, w_ih, w_hh, b_ih, b_hh):
    h, c = h0, c0
    for row in x:
        h, c = step(functional.linear(row, w_ih, b_ih) + functional.linear(h, w_hh, b_hh), c)
    return h, c


def transformer_block(x, bias, **w):
    def linear(name, source):
        return source @ w[f"{name}_w"] + w[f"{name}_b"]

    def norm(n, source):
        return functional.layer_norm(source, (64,), w[f"norm{n}_gain"], w[f"norm{n}_b"])

    q, k, v = (linear(name, norm(1, x)).unflatten(2, (2, 32)).transpose(1, 2) for name in "qkv")
    mixed = functional.scaled_dot_product_attention(q, k, v, bias)
    middle = x + linear("out", mixed.transpose(1, 2).flatten(2))
    return (middle + linear("down", functional.gelu(linear("up", norm(2, middle)))),)


def wave(shape, phase):
    """Test data that needs no storing."""
    return (0.3 * np.sin(np.arange(np.prod(shape)) * 1.7 + phase)).reshape(shape).astype(np.float32)


if __name__ == "__main__":
    for function, file in [
        (lstm_cell, "lstm_cell.onnxtxt"),
        (lstm, "lstm.onnx"),
        (transformer_block, "transformer_block.onnx"),
    ]:
        graph = onnx.load(SAMPLES / file).graph
        arrays = {
            t.name: onnx.numpy_helper.to_array(t)
            for t in graph.initializer
            if t.dims and t.data_type == 1
        }
        for n, value in enumerate(graph.input):
            arrays[value.name] = wave(
                [d.dim_value or 3 for d in value.type.tensor_type.shape.dim], n
            )
        tensors = {
            n: torch.tensor(a, dtype=torch.float64, requires_grad=True) for n, a in arrays.items()
        }
        results = function(**tensors)
        torch.autograd.backward(
            results, [torch.tensor(wave(r.shape, 9 + n)).double() for n, r in enumerate(results)]
        )
        # Every seventh item keeps the files small.
        np.savez_compressed(
            HERE / function.__name__,
            **{n: t.grad.float().numpy().ravel()[::7] for n, t in tensors.items()},
        )
