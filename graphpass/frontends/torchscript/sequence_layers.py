"""torch's recurrent and attention layers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from graphpass.frontends.torchscript.arithmetic import add, compare, div, mul, sub, where
from graphpass.frontends.torchscript.emitter import Emitter, Int, Translation
from graphpass.frontends.torchscript.layers import layer_norm, linear
from graphpass.frontends.torchscript.layout import (
    cat,
    chunk,
    permute,
    reshape,
    slice_,
    stack,
    transpose,
)
from graphpass.frontends.torchscript.syntax import ConversionError

_PADDING_MASK = 1


def _gates(
    e: Emitter, x: ir.Value, h: ir.Value, *weights: ir.Value | None
) -> tuple[ir.Value, ir.Value]:
    w_ih, w_hh, b_ih, b_hh = weights
    assert w_ih is not None and w_hh is not None
    return linear(e, x, w_ih, b_ih), linear(e, h, w_hh, b_hh)


def _lstm_cell(e: Emitter, x: ir.Value, state: list[ir.Value], *weights: ir.Value | None) -> Any:
    i, f, g, o = chunk(e, add(e, *_gates(e, x, state[0], *weights)), 4, -1)
    kept = mul(e, e.op("Sigmoid", f), state[1])
    added = mul(e, e.op("Sigmoid", i), e.op("Tanh", g))
    cell = add(e, kept, added)
    return mul(e, e.op("Sigmoid", o), e.op("Tanh", cell)), cell


def _gru_cell(e: Emitter, x: ir.Value, h: ir.Value, *weights: ir.Value | None) -> ir.Value:
    (xr, xz, xn), (hr, hz, hn) = (chunk(e, gates, 3, -1) for gates in _gates(e, x, h, *weights))
    reset, update = e.op("Sigmoid", add(e, xr, hr)), e.op("Sigmoid", add(e, xz, hz))
    new = e.op("Tanh", add(e, xn, mul(e, reset, hn)))
    return add(e, new, mul(e, update, sub(e, h, new)))


@dataclass(frozen=True)
class _Recurrence:
    op_type: str
    gate_order: tuple[int, ...]
    """These are torch's gates, in the order that ONNX stores them."""
    activation: str | None = None

    def __call__(self, e: Emitter, x: ir.Value, state: Any, weights: Any, *settings: Any) -> Any:
        if not isinstance(weights, list):
            raise ConversionError("packed sequences are not supported")
        has_biases, layers, dropout, train, is_bidirectional, batch_first = settings
        directions = 2 if is_bidirectional else 1
        per_direction = 4 if has_biases else 2
        if len(weights) != layers * directions * per_direction or (train and dropout):
            raise ConversionError("projections, and dropout in training mode, are not supported")
        initial = state if isinstance(state, list) else [state]
        if batch_first:
            x = transpose(e, x, 0, 1)
        finals = []
        for layer in range(layers):
            first, last = layer * directions, (layer + 1) * directions
            own = [weights[d * per_direction : (d + 1) * per_direction] for d in range(first, last)]
            x, *final = self._layer(e, x, [slice_(e, s, 0, first, last) for s in initial], own)
            finals.append(final)
        states = (cat(e, list(of_layers)) for of_layers in zip(*finals, strict=True))
        if batch_first:
            x = transpose(e, x, 0, 1)
        return x, *states

    def _layer(
        self, e: Emitter, x: ir.Value, state: list[ir.Value], weights: list[list[ir.Value]]
    ) -> list[ir.Value]:
        hidden = e.size(weights[0][1], 1)
        hidden = hidden if isinstance(hidden, int) else e.size(state[0], 2)
        if not isinstance(hidden, int):
            raise ConversionError("the hidden size is not known. Give the weights with --weights")
        w, r, *biases = (
            stack(e, [self._reordered(e, weight) for weight in of_directions])
            for of_directions in zip(*weights, strict=True)
        )
        direction = "forward" if len(weights) == 1 else "bidirectional"
        settings: dict[str, Any] = {"direction": direction}
        if self.op_type == "GRU":
            settings["linear_before_reset"] = 1
        if self.activation:
            settings["activations"] = [self.activation] * len(weights)
        inputs = x, w, r, cat(e, biases, 1) if biases else None, None, *state
        y, *final = e.ops(self.op_type, 1 + len(state), *inputs, hidden_size=hidden, **settings)
        return [e.op("Reshape", permute(e, y, [0, 2, 1, 3]), [0, 0, hidden * len(weights)]), *final]

    def _reordered(self, e: Emitter, weight: ir.Value) -> ir.Value:
        gates = chunk(e, weight, len(self.gate_order))
        return cat(e, [gates[index] for index in self.gate_order])


def _scores(e: Emitter, query: ir.Value, key: ir.Value, scale: float | None) -> ir.Value:
    product, depth = e.op("MatMul", query, transpose(e, key, -2, -1)), e.size(query, -1)
    if scale is not None:
        return mul(e, product, scale)
    if isinstance(depth, int):
        return mul(e, product, 1 / math.sqrt(depth))
    return div(e, product, e.op("Sqrt", e.like(depth, product)))


def _attention(
    e: Emitter,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    attn_mask: ir.Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> ir.Value:
    if dropout_p:
        raise ConversionError("this attention has dropout. Call .eval() on the module first")
    if enable_gqa:
        key, value = (_repeat_heads(e, x, e.size(query, -3)) for x in (key, value))
    scores = _scores(e, query, key, scale)
    if is_causal:
        everywhere = e.op("Expand", e.like(-math.inf, scores), e.sizes(scores)[-2:])
        scores = add(e, scores, e.op("Trilu", everywhere, e.index(1), upper=1))
    if attn_mask is None:
        return e.op("MatMul", e.op("Softmax", scores, axis=-1), value)
    if e.dtype(attn_mask) == ir.DataType.BOOL:
        is_hidden, scores = e.op("Not", attn_mask), where(e, attn_mask, scores, -math.inf)
    else:
        is_hidden, scores = compare(e, "Equal", attn_mask, -math.inf), add(e, scores, attn_mask)
    attended = e.op("MatMul", e.op("Softmax", scores, axis=-1), value)
    # torch gives zeros for a row that is masked entirely.
    return where(e, e.op("ReduceMin", is_hidden, [-1]), 0, attended)


def _repeat_heads(e: Emitter, x: ir.Value, heads: Int) -> ir.Value:
    *batch, own_heads, length, depth = e.sizes(x)
    repeats = e.number(div(e, heads, own_heads, "trunc"))
    repeated = e.op("Expand", e.op("Unsqueeze", x, [-3]), [repeats, 1, 1])
    return reshape(e, repeated, [*batch, heads, length, depth])


def _multi_head(e: Emitter, query: ir.Value, key: ir.Value, value: ir.Value, *rest: Any) -> Any:
    width, heads, qkv_weight, qkv_bias, out_weight, out_bias, mask, _, averages, mask_type = rest
    projections = zip(
        (query, key, value), chunk(e, qkv_weight, 3), chunk(e, qkv_bias, 3), strict=True
    )
    q, k, v = (
        transpose(e, e.op("Reshape", linear(e, *layer), [0, 0, heads, width // heads]), 1, 2)
        for layer in projections
    )
    scores = _scores(e, q, k, None)
    if mask is not None:  # The fused op reads any mask as "nonzero hides".
        if mask_type == _PADDING_MASK:
            mask = e.op("Unsqueeze", mask, [1, 2])
        scores = where(e, mask, -math.inf, scores)
    weights = e.op("Softmax", scores, axis=-1)
    merged = e.op("Reshape", transpose(e, e.op("MatMul", weights, v), 1, 2), [0, 0, width])
    shown = e.op("ReduceMean", weights, [1], keepdims=0) if averages else weights
    return linear(e, merged, out_weight, out_bias), shown


def _encoder_layer(e: Emitter, x: ir.Value, *arguments: Any) -> ir.Value:
    attention, (uses_gelu, norm_first, eps) = arguments[:6], arguments[6:9]
    norms, feed_forward = (arguments[9:11], arguments[11:13]), arguments[13:17]
    mask, mask_type = arguments[17:]

    def attend(x: ir.Value) -> Any:
        return _multi_head(e, x, x, x, *attention, mask, False, False, mask_type)[0]

    def expand_and_contract(x: ir.Value) -> ir.Value:
        wide = e.op("Gelu" if uses_gelu else "Relu", linear(e, x, *feed_forward[:2]))
        return linear(e, wide, *feed_forward[2:])

    for layer, (weight, bias) in zip((attend, expand_and_contract), norms, strict=True):
        if norm_first:
            x = add(e, x, layer(layer_norm(e, x, [attention[0]], weight, bias, eps)))
        else:
            x = layer_norm(e, add(e, x, layer(x)), [attention[0]], weight, bias, eps)
    return x


TRANSLATIONS: dict[str, Translation] = {
    "_native_multi_head_attention": _multi_head,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "gru": _Recurrence("GRU", (1, 0, 2)),
    "gru_cell": _gru_cell,
    "lstm": _Recurrence("LSTM", (0, 3, 1, 2)),
    "lstm_cell": _lstm_cell,
    "rnn_relu": _Recurrence("RNN", (0,), "Relu"),
    "rnn_relu_cell": lambda e, *arguments: e.op("Relu", add(e, *_gates(e, *arguments))),
    "rnn_tanh": _Recurrence("RNN", (0,), "Tanh"),
    "rnn_tanh_cell": lambda e, *arguments: e.op("Tanh", add(e, *_gates(e, *arguments))),
    "scaled_dot_product_attention": _attention,
}
