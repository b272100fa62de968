"""Writes each case's graph as torch prints it, with its weights, inputs and torch's results.

Needs torch, which graphpass does not: python tests/data/torchscript/generate.py
"""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

HERE = Path(__file__).parent


def lstm_cell(x, hx, cx, w_ih, w_hh, b_ih, b_hh):
    gates = x.mm(w_ih.t()) + hx.mm(w_hh.t()) + b_ih + b_hh
    i, f, g, o = gates.chunk(4, 1)
    cy = f.sigmoid() * cx + i.sigmoid() * g.tanh()
    hy = o.sigmoid() * cy.tanh()
    return hy, cy


def lstm_layer(xs, hx, cx, w_ih, w_hh, b_ih, b_hh):
    steps = xs.unbind(0)
    outputs = torch.jit.annotate(list[Tensor], [])
    for t in range(len(steps)):
        hx, cx = lstm_cell(steps[t], hx, cx, w_ih, w_hh, b_ih, b_hh)
        outputs.append(hx)
    return torch.stack(outputs), hx, cx


def branches(x, y):
    if bool(x.sum() > 0):
        z = torch.addmm(y, x, x.t(), beta=0.5, alpha=2.0)
        n = 1
    else:
        z = torch.add(y, x.mm(x.t()), alpha=-3)
        n = x.size(1)
    return z * n, z.sub(y, alpha=2)


def halve_until_small(x):
    count = 0
    x = x.clone()
    while bool(x.abs().max() > 0.2):
        x *= 0.5
        count += 1
    return x + count


def views_in_place(x):
    y = x.clone()
    row, turned = y[1], y.t()
    left, right = y.chunk(2, 1)
    left.sigmoid_()
    row.mul_(3)
    turned[0].add_(1)
    y[:, 1:3] = x[:, :2] * 2
    y.relu_()
    return y, row + 0, right + 0


def arithmetic(x, y):
    whole = (x * 4).long()
    return (
        torch.where(x > y, x, y * 2).clamp(-0.5, 0.7) + x.clamp(min=0.1).rsqrt(),
        whole // 3 + whole % 3 + torch.div(whole, 3, rounding_mode="trunc"),
        whole / 3 + (1 - x) + x % 0.7 + torch.lerp(x, y, 0.3) + torch.addcmul(x, x, y, value=2),
        ((x > 0) & ~(y > 0) | (x == y)).float() + x.masked_fill(y < 0, 2.0) + x.abs() ** 1.5,
        functional.silu(x) + functional.elu(x) + functional.softplus(x, 2.0) + functional.mish(x),
        functional.hardswish(x)
        + functional.hardsigmoid(x)
        + functional.gelu(x, approximate="tanh"),
        x.var(1, keepdim=True) + x.std(0) + x.mean() + x.sum((0, 1)) + x.max(1, keepdim=True)[0],
        x.argmax(1) + x.min(1)[1],
        functional.log_softmax(x, 0) + torch.einsum("ij,kj->ik", x, y).sum(1, keepdim=True),
    )


def rearranging(x):
    a, b = x.split([1, 2], 1)
    ramp = torch.arange(x.size(2)).float()
    return (
        torch.cat([b, a], 1).permute(2, 0, 1).flatten(1),
        torch.stack([x, x.flip([0, 2])], -1)[:, 1:, ::2].unsqueeze(0).squeeze(0),
        functional.pad(x, (1, 2, 0, 1), value=3.0).repeat(1, 2, 1).narrow(1, 1, 3),
        a.expand(-1, 2, -1) + ramp + torch.ones_like(b).triu(1) + x.new_zeros(4),
        x.reshape(x.size(0), -1).unflatten(1, (2, 6)).index_select(2, torch.arange(1, 5, 2)),
    )


class GruCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.from_input, self.from_state = nn.Linear(4, 15), nn.Linear(5, 15)

    def forward(self, x, h):
        xr, xz, xn = self.from_input(x).chunk(3, 1)
        hr, hz, hn = self.from_state(h).split(5, 1)
        new = torch.tanh(xn + torch.sigmoid(xr + hr) * hn)
        return new + torch.sigmoid(xz + hz) * (h - new)


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)
        )
        self.inner = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.GroupNorm(2, 4))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))

    def forward(self, image):
        x = self.stem(image)
        y = self.inner(x)
        y += x
        return self.head(functional.leaky_relu(y, 0.1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(11, 8), nn.LayerNorm(8)
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        batch, length, width = x.shape
        q, k, v = (
            self.qkv(self.norm(x)).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        )
        fused = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        spelled = (q @ k.transpose(-1, -2) / 2.0).softmax(-1) @ v
        return x + self.out((fused + spelled).transpose(1, 2).reshape(batch, length, width))


def mlp():
    layers = nn.Linear(6, 9), nn.ReLU(), nn.Dropout(0.1), nn.Linear(9, 3), nn.Softmax(-1)
    return nn.Sequential(*layers)


def decoder():
    return nn.Sequential(
        nn.ConvTranspose2d(2, 3, 3, stride=2, padding=1, output_padding=1),
        nn.InstanceNorm2d(3, affine=True),
        nn.PReLU(3),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(3, 2, 2, padding="same", dilation=3),
        nn.AvgPool2d(3, 2, 1),
        nn.Upsample(size=(5, 7), mode="bilinear"),
        nn.RMSNorm(7),
    )


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **options)


def cases():
    r = torch.randn
    cell = r(3, 4), r(3, 5), r(3, 5), r(20, 4), r(20, 5), r(20), r(20)
    both = {
        "lstm_cell": (lstm_cell, cell),
        "lstm_layer": (lstm_layer, (r(6, 3, 4), *cell[1:])),
        "views_in_place": (views_in_place, (r(3, 4),)),
        "arithmetic": (arithmetic, (r(3, 4), r(3, 4))),
        "rearranging": (rearranging, (r(2, 3, 4),)),
        "gru_cell": (GruCell(), (r(2, 4), r(2, 5))),
        "mlp": (mlp(), (r(2, 6),)),
        "cnn": (Cnn(), (r(2, 3, 8, 8),)),
        "block": (Block(), (torch.randint(11, (2, 5)),)),
        "nn_lstm_cell": (nn.LSTMCell(4, 5), (r(3, 4),)),
        "nn_gru_cell": (nn.GRUCell(4, 5), (r(3, 4),)),
    }
    scripted = {
        "branches_then": (branches, (r(3, 4).abs(), r(3, 3))),
        "branches_else": (branches, (-r(3, 4).abs(), r(3, 3))),
        "halve_until_small": (halve_until_small, (r(2, 3),)),
    }
    traced = {
        "nn_lstm": (nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True), (r(2, 3, 4),)),
        "nn_gru": (nn.GRU(4, 5, bias=False), (r(3, 2, 4),)),
        "decoder": (decoder(), (r(2, 2, 3, 3),)),
        "encoder_layer": (encoder_layer(), (r(2, 5, 8),)),
        "encoder_layer_fast": (encoder_layer(norm_first=True, activation="gelu"), (r(2, 5, 8),)),
    }
    for name, case in (both | scripted).items():
        yield f"{name}.script", *case
    for name, case in (both | traced).items():
        yield f"{name}.trace", *case


def flat(result):
    return [result] if isinstance(result, Tensor) else [t for item in result for t in flat(item)]


def write(name, function, inputs):
    weights = {}
    if isinstance(function, nn.Module):
        weights = function.eval().state_dict()
        for key, tensor in weights.items():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5) if "var" in key else tensor.normal_(0, 0.5)
    # Without gradients torch takes its fused path for a transformer layer.
    with torch.set_grad_enabled("fast" not in name):
        is_script = name.endswith(".script")
        trace = functools.partial(torch.jit.trace, example_inputs=inputs, check_trace=False)
        compiled = (torch.jit.script if is_script else trace)(function)
        results = flat(function(*inputs))
    text = re.sub(r"# \S*/", "# ", str(compiled.inlined_graph))
    (HERE / f"{name}.txt").write_text(text)
    arrays = {f"weight/{key}": tensor for key, tensor in weights.items()}
    arrays |= {f"input/{index}": tensor for index, tensor in enumerate(inputs)}
    arrays |= {f"result/{index}": tensor for index, tensor in enumerate(results)}
    np.savez_compressed(HERE / f"{name}.npz", **{k: t.detach().numpy() for k, t in arrays.items()})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for case in cases():
        write(*case)
