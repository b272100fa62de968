from family_cases import Case, integers, weights

_BODY = """
    bytes, step, zero = DynamicQuantizeLinear (x)
    sums = MatMulInteger (bytes, w, zero) whole = Cast <to = 1> (sums)
    scale = Mul (step, steps) scaled = Mul (whole, scale) biased = Add (scaled, b) y = Gelu (biased)
"""
_WEIGHTS = {
    "w": integers("int8", 384, 1536, bits=7),
    "steps": weights(1536, terms=384 * 64**2),
    "b": weights(1536),
}

CASES = [
    Case("one row", {"intmatmul"}, _BODY, {"x": (1, 384)}, _WEIGHTS),
    Case("many rows", {"intmatmul"}, _BODY, {"x": (128, 384)}, _WEIGHTS),
]
