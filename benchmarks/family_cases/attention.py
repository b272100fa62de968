from family_cases import Case

_HEADS = {"query": (6, 128, 32), "key": (6, 32, 128), "value": (6, 128, 32)}
_PLAIN = """
    scale = Constant <value_float = 0.125> () q = Mul (query, scale)
    k = Transpose <perm = [0, 2, 1]> (key) s = MatMul (q, k) w = Softmax (s) y = MatMul (w, value)
"""


def _sizes(heads: int, queries: int, keys: int) -> dict[str, tuple[int, ...]]:
    return {"query": (heads, queries, 64), "key": (heads, keys, 64), "value": (heads, keys, 64)}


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
    Case("many keys", {"attention/plain", "attention/chunked"}, _PLAIN, _sizes(1, 96, 1500)),
    Case("one query", {"attention/streamed"}, _PLAIN, _sizes(6, 1, 1500)),
    Case("long past", {"attention/streamed", "attention/chunked"}, _PLAIN, _sizes(1, 1, 8192)),
]
