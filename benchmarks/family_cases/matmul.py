from family_cases import Case, weights

_SQUARE = {"w": weights(384, 384, terms=384)}

CASES = [
    Case("one row", {"matmul/forwards"}, "y = MatMul (x, w)", {"x": (1, 384)}, _SQUARE),
    Case(
        "bias and Gelu",
        {"matmul/forwards"},
        "p = MatMul (x, w) s = Add (p, b) y = Gelu (s)",
        {"x": (128, 384)},
        {"w": weights(384, 1536, terms=384), "b": weights(1536)},
    ),
    Case(
        "two recurrent steps",
        {"matmul/forwards", "matmul/backwards"},
        "p = MatMul (x, w) h = Tanh (p) y = MatMul (h, w)",
        {"x": (1, 384)},
        _SQUARE,
    ),
]
