from family_cases import Case, weights

_SAME = "pads = [1, 1, 1, 1]"

CASES = [
    Case(
        "3x3",
        {"region/winograd"},
        f"c = Conv <{_SAME}> (x, w) y = Relu (c)",
        {"x": (1, 64, 20, 20)},
        {"w": weights(64, 64, 3, 3, terms=576)},
        {"pack-conv": {"winograd": True}},
    ),
    Case(
        "inverted residual",
        {"region/direct", "region/depthwise", "region/map", "region/bands"},
        f"a = Conv (x, w0) b = Relu (a) c = Conv <group = 96, {_SAME}> (b, w1) d = Relu (c)"
        " e = Conv (d, w2) y = Add (e, x)",
        {"x": (1, 16, 56, 56)},
        {
            "w0": weights(96, 16, 1, 1, terms=16),
            "w1": weights(96, 1, 3, 3, terms=9),
            "w2": weights(16, 96, 1, 1, terms=96),
        },
    ),
    Case(
        "transposed",
        {"region/transposed"},
        f"y = ConvTranspose <strides = [2, 2], {_SAME}> (x, w)",
        {"x": (8, 64, 4, 4)},
        {"w": weights(64, 32, 4, 4, terms=256)},
    ),
]
