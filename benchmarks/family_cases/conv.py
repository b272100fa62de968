import numpy as np

from family_cases import Array, Case, weights

_IMAGES = {"pack-conv": {"images": True, "regions": False}}
_WINOGRAD = {"pack-conv": {"images": True, "regions": False, "winograd": True}}


def _partly_subnormal() -> Array:
    filters = weights(32, 32, 3, terms=96)
    filters[:, ::4] *= np.float32(1e-39)
    return filters


CASES = [
    Case(
        "1x1",
        {"conv/direct"},
        "c = Conv (x, w) y = Relu (c)",
        {"x": (1, 32, 56, 56)},
        {"w": weights(96, 32, 1, 1, terms=32)},
        _IMAGES,
    ),
    Case(
        "3x3",
        {"conv/winograd"},
        "y = Conv <pads = [1, 1, 1, 1]> (x, w)",
        {"x": (1, 64, 28, 28)},
        {"w": weights(64, 64, 3, 3, terms=576)},
        _WINOGRAD,
    ),
    Case(
        "1-D, dilated",
        {"conv/winograd"},
        "y = Conv <pads = [9, 9], dilations = [3]> (x, w)",
        {"x": (1, 96, 512)},
        {"w": weights(96, 96, 7, terms=672)},
        _WINOGRAD,
    ),
    Case(
        "depthwise",
        {"conv/by-filter"},
        "y = Conv <group = 96, pads = [1, 1, 1, 1]> (x, w)",
        {"x": (1, 96, 56, 56)},
        {"w": weights(96, 1, 3, 3, terms=9)},
        _IMAGES,
    ),
    Case(
        "few positions",
        {"conv/tiny"},
        "y = Conv <pads = [1, 1]> (x, w)",
        {"x": (1, 128, 4)},
        {"w": weights(64, 128, 3, terms=384)},
    ),
    Case(
        "transposed",
        {"conv/direct"},
        "y = ConvTranspose <strides = [8], pads = [4, 4]> (x, w)",
        {"x": (1, 64, 128)},
        {"w": weights(64, 32, 16, terms=128)},
    ),
    Case(
        "subnormal weights",
        {"conv/direct", "conv/flushed"},
        "y = Conv <pads = [1, 1]> (x, w)",
        {"x": (1, 32, 512)},
        {"w": _partly_subnormal()},
    ),
]
