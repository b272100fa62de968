from family_cases import Case, weights

_DIRECT = {"matmul/forwards", "matmul/direct"}
_SQUARE = {"w": weights(384, 384, terms=384)}

CASES = [
    Case("one row", _DIRECT, "y = MatMul (x, w)", {"x": (1, 384)}, _SQUARE),
    Case(
        "bias and Gelu",
        {"matmul/forwards"},
        "p = MatMul (x, w) s = Add (p, b) y = Gelu (s)",
        {"x": (128, 384)},
        {"w": weights(384, 1536, terms=384), "b": weights(1536)},
    ),
    Case(
        "shallow, with bias and Relu",
        _DIRECT,
        "p = MatMul (x, w) s = Add (p, b) y = Relu (s)",
        {"x": (200, 9)},
        {"w": weights(9, 512, terms=9), "b": weights(512)},
    ),
    Case(
        "two recurrent steps",
        _DIRECT | {"matmul/backwards"},
        "p = MatMul (x, w) h = Tanh (p) y = MatMul (h, w)",
        {"x": (1, 384)},
        _SQUARE,
    ),
]

_HALVES = {"w": weights(576, 1536, terms=576).astype("float16").astype("float32")}
CASES += [
    Case(
        name,
        {"matmul/forwards", "matmul/direct", variant},
        "y = MatMul (x, w)",
        {"x": (rows, 576)},
        _HALVES,
    )
    for name, variant, rows in [
        ("one row by 16-bit weights", "matmul/halves-streamed", 1),
        ("many rows by 16-bit weights", "matmul/halves-widened", 64),
    ]
]
