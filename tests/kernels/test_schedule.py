"""How many loops over a row each reduction takes, and what is computed outside them."""

import onnx_ir as ir
import pytest

from graphpass.kernels.expressions import Recorder
from graphpass.kernels.loop import Apply, Kernel, Load, Output, Store
from graphpass.kernels.rows import ROW_FORMULAS
from graphpass.kernels.schedule import hoistable, schedule
from graphpass.kernels.types import FLOAT


def kernel_of(op_type, inputs):
    recorder = Recorder()
    loads = [recorder.record(Load(FLOAT, index)) for index in range(inputs)]
    result = ROW_FORMULAS[op_type](ir.node(op_type, []), *loads)
    output = Output(FLOAT, (Store(result.register, tuple(range(inputs))),))
    return Kernel((FLOAT,) * inputs, recorder.instructions, (output,), row_axes=1)


@pytest.mark.parametrize(
    ("op_type", "inputs", "reductions"),
    [
        ("RMSNormalization", 2, [["sum"], []]),
        ("Softmax", 1, [["max"], ["sum"], []]),
        # The second sum, relative to the first element, costs no loop of its own.
        ("LayerNormalization", 2, [["sum", "sum"], ["sum"], []]),
    ],
)
def test_loops(op_type, inputs, reductions):
    loops = schedule(kernel_of(op_type, inputs))
    assert [[reduce.kind for reduce in loop.reductions.values()] for loop in loops] == reductions


def test_what_is_the_same_for_a_whole_row_is_computed_once():
    kernel = kernel_of("LayerNormalization", 2)
    inside = [kernel.instructions[r] for loop in schedule(kernel) for r in loop.inside]
    assert {item.primitive for item in inside if isinstance(item, Apply)} == {"sub", "mul"}


def test_a_softmax_keeps_its_exponentials():
    kernel = kernel_of("Softmax", 1)
    _, summing, scaling = schedule(kernel)
    assert kernel.instructions[summing.kept].primitive == "exp_of_nonpositive"
    assert scaling.reused == summing.kept
    assert len(scaling.inside) == 2


def test_cheap_values_are_computed_again():
    assert {loop.kept for loop in schedule(kernel_of("LayerNormalization", 2))} == {None}


def test_only_costly_values_of_some_of_the_loads_are_hoistable():
    recorder = Recorder()
    x, gate = (recorder.record(Load(FLOAT, index)) for index in range(2))
    factor = (-gate).apply("sigmoid")
    result = (x * factor + x.mean()).apply("tanh")
    output = Output(FLOAT, (Store(result.register, (x.register, gate.register)),))
    kernel = Kernel((FLOAT, FLOAT), recorder.instructions, (output,), row_axes=1)
    assert hoistable(kernel) == {factor.register: [gate.register]}
