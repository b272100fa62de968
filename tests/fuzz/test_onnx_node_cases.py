"""ONNX's own test of each op. What onnxruntime passes as it is, it must pass once optimized."""

import copy
import warnings

import numpy as np
import onnx
import pytest
from batches import EAGER, Batch
from helpers import open_session
from onnx.backend.test.case.node import collect_testcases

IR_VERSION = 10


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        collected = collect_testcases(None)
    for case in collected:
        case.model.ir_version = min(case.model.ir_version, IR_VERSION)
    return [case for case in collected if failure(case, case.model, feed_of(case)) is None]


def plain(data):
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data


def feed_of(case):
    inputs = map(plain, case.data_sets[0][0])
    return {value.name: data for value, data in zip(case.model.graph.input, inputs, strict=False)}


def assert_close(got, want, case):
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_close(*pair, case)
    elif want is not None and want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, case.rtol, case.atol, strict=True)
    else:
        np.testing.assert_array_equal(got, want)


def failure(case, model, feed, library=None):
    try:
        results = open_session(model, library).run(None, feed)
        assert_close(results, [plain(data) for data in case.data_sets[0][1]], case)
    except Exception as error:
        return f"{case.name}: {' '.join(str(error).split())[:300]}"
    return None


def with_constants(case):
    """The model with its tensor inputs as initializers, and the feed that is left."""
    model, feed = copy.deepcopy(case.model), feed_of(case)
    for value in list(model.graph.input):
        if value.type.HasField("tensor_type"):
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(feed.pop(value.name), value.name)
            )
            model.graph.input.remove(value)
    model.ir_version = IR_VERSION
    return model, feed


def with_constant_parameters(case):
    """Only the first input stays one, so that weights are packed and axes are known."""
    model, feed = with_constants(case)
    for first in case.model.graph.input[:1]:
        if first.name not in feed:
            del model.graph.initializer[0]
            model.graph.input.insert(0, first)
            feed[first.name] = feed_of(case)[first.name]
    return model, feed


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(lambda case: (case.model, feed_of(case)), marks=pytest.mark.slow),
        with_constants,
        with_constant_parameters,
    ],
    ids=["as it is", "constant inputs", "constant parameters"],
)
def test_node_cases(cases, variant):
    batch, optimized = Batch(), []
    for case in cases:
        model, feed = variant(case)
        try:
            entry = case, batch.optimize(model, options=EAGER), feed
            assert failure(*entry) is None
            optimized.append(entry)
        except Exception:
            # Opening a session takes long, so the variant itself runs only to excuse a failure.
            if failure(case, model, feed) is None:
                raise
    library = batch.library()
    with_kernels = [(*entry, library) for entry in optimized if entry[1].functions]
    print(f"{len(optimized)} cases, {len(with_kernels)} with {len(batch.kernels)} kernels")
    assert len(optimized) > 900
    assert len(with_kernels) > 400 or variant is with_constants  # Those fold away.
    assert list(filter(None, (failure(*entry) for entry in with_kernels))) == []
