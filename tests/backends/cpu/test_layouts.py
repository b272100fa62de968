"""A layout puts each weight where docs/layouts.md says, and its ops take it back."""

import dataclasses

import numpy as np
import onnx
import pytest
from helpers import normal, op_counts, optimize_and_compare, parse

import graphpass
from graphpass.backends.cpu.families.matmul import matmul_layout
from graphpass.backends.cpu.families.recurrence import recurrence_layout


def numbered(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def stored_weights(op, weights):
    model = parse(f"g (float[a,b,c] x) => (y) {{ y = {op} (x, w) }}", w=weights)
    graphpass.optimize(model, "out.onnx", library=False, check=False)
    (stored,) = onnx.load("out.onnx").graph.initializer
    return onnx.numpy_helper.to_array(stored)


def test_matmul_panels():
    weights, layout = numbered(3, 20), matmul_layout(3, 20)
    packed = layout.pack(weights)
    assert packed.shape == layout.packed_shape == (2, 3, 16)
    for k, column in np.ndindex(3, 20):
        assert packed[column // 16, k, column % 16] == weights[k, column]
    assert not packed[1, :, 4:].any()
    flat = dataclasses.replace(layout, is_flat=True)
    np.testing.assert_array_equal(flat.pack(weights), packed.ravel(), strict=True)
    assert len({layout, matmul_layout(3, 20), flat, matmul_layout(3, 21)}) == 3


def test_each_gate_of_a_recurrence_starts_a_panel():
    weights = numbered(20, 3 * 20)
    packed = recurrence_layout(20, 3).pack(weights)
    assert packed.shape == (3, 2, 20, 16)
    for k, gate, column in np.ndindex(20, 3, 20):
        assert packed[gate, column // 16, k, column % 16] == weights[k, gate * 20 + column]


def test_convolution_panels():
    weights = numbered(40, 2, 3)
    packed = stored_weights("Conv <group = 2>", weights)
    assert packed.shape == (2, 2, 6, 16)
    for group, filter_, channel, tap in np.ndindex(2, 20, 2, 3):
        place = group, filter_ // 16, channel * 3 + tap, filter_ % 16
        assert packed[place] == weights[group * 20 + filter_, channel, tap]


def test_a_transposed_convolution_has_a_filter_for_each_phase():
    weights = numbered(3, 16, 4)
    packed = stored_weights("ConvTranspose <strides = [2]>", weights)
    assert packed.shape == (1, 2, 6, 16)
    for channel, output, tap, phase in np.ndindex(3, 16, 2, 2):
        weight = weights[channel, output, tap * 2 + phase]
        panel, column = divmod(output * 2 + phase, 16)
        assert packed[0, panel, channel * 2 + tap, column] == weight


@pytest.mark.parametrize("columns", [96, 100])
def test_a_weight_that_others_read_is_packed_by_ops(columns):
    text = "g (float[n,64] x, float[1] s) => (y, z) { y = MatMul (x, w) z = Mul (w, s) }"
    model = parse(text, w=normal(64, columns) / 8)
    feed = {"x": normal(3, 64), "s": normal(1)}
    result = optimize_and_compare(model, [feed], passes="pack-matmul,fuse,lower")
    assert result.library and op_counts()["Transpose"] == 1
