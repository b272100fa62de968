from family_cases import Case

_HEADS = {"query": (6, 128, 32), "key": (6, 32, 128), "value": (6, 128, 32)}

CASES = [
    Case(
        "scaled",
        {"attention/plain"},
        """
        scale = Constant <value_float = 0.177> () q = Mul (query, scale)
        s = MatMul (q, key) w = Softmax (s) y = MatMul (w, value)
        """,
        _HEADS,
    ),
    Case(
        "masked",
        {"attention/scored"},
        "p = MatMul (query, key) s = Add (p, mask) w = Softmax (s) y = MatMul (w, value)",
        _HEADS | {"mask": (1, 128, 128)},
    ),
]
