"""batchmm's default thresholds, each from both sides."""

import pytest
from helpers import normal, parse

import graphpass


def matmuls_left(inputs, outputs, body, **weights):
    model = parse(
        f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(body)} }}", **weights
    )
    *_, last = graphpass.dump(model, passes="batchmm")
    left = last.text().count("= MatMul")
    assert bool(last.record.remarks) == (left > 1), "matmuls that stay apart get a reason"
    return left


@pytest.mark.parametrize(
    ("count", "rows", "left"), [(4, 16, 1), (3, 16, 3), (4, 17, 4), (4, "n", 4)]
)
def test_a_shared_operand_times_weights(count, rows, left):
    each = range(count)
    weights = {f"w{i}": normal(8, 8, seed=i) for i in each}
    body = [f"y{i} = MatMul (x, w{i})" for i in each]
    assert matmuls_left([f"float[{rows},8] x"], [f"y{i}" for i in each], body, **weights) == left


def test_weights_that_another_node_needs_stay_apart():
    weights = {f"w{i}": normal(8, 8, seed=i) for i in range(4)}
    body = ["z = Neg (w0)", *(f"y{i} = MatMul (x, w{i})" for i in range(4))]
    assert matmuls_left(["float[1,8] x"], ["z", "y0", "y1", "y2", "y3"], body, **weights) == 4


@pytest.mark.parametrize(
    ("count", "rows", "width", "left"),
    [
        (2, 4, 256, 1),
        (2, 5, 256, 2),
        (2, 4, 255, 2),
        (8, 4, 8, 1),
        (7, 4, 8, 7),
        (8, 5, 8, 8),
        (8, 16, 256, 1),
        (8, "n", 256, 1),
        (8, 17, 256, 8),
    ],
)
def test_a_shared_operand_times_other_values(count, rows, width, left):
    each = range(count)
    inputs = [f"float[{width},{width}] w", *(f"float[{rows},{width}] x{i}" for i in each)]
    body = [f"y{i} = MatMul (x{i}, w)" for i in each]
    assert matmuls_left(inputs, [f"y{i}" for i in each], body) == left


def test_two_slices_of_one_tensor_are_enough():
    body = ["a, b = Split <axis = 1, num_outputs = 2> (w) p = MatMul (x, a) q = MatMul (x, b)"]
    assert matmuls_left(["float[n,8] x", "float[8,8] w"], ["p", "q"], body) == 1


@pytest.mark.parametrize(
    ("count", "outer", "inner", "has_weights", "left"),
    [
        (2, 128, 16, False, 1),
        (2, 127, 16, False, 2),
        (2, 128, 17, False, 2),
        (4, 128, 17, False, 1),
        (4, 8, 16, False, 1),
        (3, 8, 16, False, 3),
        (4, 8, 17, False, 4),
        (4, 8, 17, True, 1),
        (3, 8, 17, True, 3),
    ],
)
def test_a_sum(count, outer, inner, has_weights, left):
    each = range(count)
    inputs, weights = [f"float[{outer},{inner}] x{i}" for i in each], {}
    if has_weights:
        weights = {f"w{i}": normal(inner, outer, seed=i) for i in each}
    else:
        inputs += [f"float[{inner},{outer}] w{i}" for i in each]
    body = [f"p{i} = MatMul (x{i}, w{i})" for i in each]
    body.append(f"y = Sum ({', '.join(f'p{i}' for i in each)})")
    assert matmuls_left(inputs, ["y"], body, **weights) == left
