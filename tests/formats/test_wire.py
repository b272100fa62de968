"""Taking weights out of a serialized model, held against protobuf's own parser."""

import numpy as np
import onnx
import pytest
from helpers import normal, parse

from graphpass.formats import wire


@pytest.mark.parametrize("length", [0, 127, 128, 16383, 16384])
def test_a_header_is_what_protobuf_writes(length):
    data = bytes(length)
    expected = onnx.TensorProto(raw_data=data).SerializeToString()
    assert wire.header(wire.RAW_DATA, length) + data == expected


def test_only_the_data_of_large_weights_is_left_out():
    large = normal(200, 100)
    model = parse("g (float x) => (y) { y = Neg (x) }", small=np.float32([1, 2]), large=large)
    data = model.SerializeToString()
    skeleton, spans = wire.without_weights(data)
    assert list(spans) == ["large"]
    offset, length = spans["large"]
    assert data[offset : offset + length] == large.tobytes()
    model.graph.initializer[1].ClearField("raw_data")
    assert onnx.ModelProto.FromString(skeleton) == model


def test_unknown_fields_of_every_size_pass_through():
    data = b"\xa0\x06\x80\x01" + b"\xa1\x06" + bytes(8) + b"\xa5\x06" + bytes(4)
    assert wire.without_weights(data) == (data, {})


@pytest.mark.parametrize(
    "data",
    [b"\x08", b"\x08" + b"\xff" * 11, b"\x3a\x05ab", b"\x3a\x02\x2a\x7f", b"\x00\x00", b"\x0b\x00"],
    ids=["no number", "endless number", "short field", "short inner field", "field 0", "group"],
)
def test_what_is_not_protobuf_is_refused(data):
    with pytest.raises(ValueError, match="runs past the end"):
        wire.without_weights(data)
