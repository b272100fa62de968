from family_cases import Case, integers, weights


def _case(name: str, variants: set[str], rows: int, bits: int, accuracy: int) -> Case:
    sizes = f"K = 576, N = 1536, bits = {bits}, block_size = 32, accuracy_level = {accuracy}"
    return Case(
        name,
        {"matmul/direct", *(f"blockwise/{variant}" for variant in variants)},
        f"y = com.microsoft.MatMulNBits <{sizes}> (x, w, scales)",
        {"x": (rows, 576)},
        {
            "w": integers("uint8", 1536, 18, 4 * bits),
            "scales": weights(1536, 18, terms=576 * 4**bits),
        },
    )


CASES = [
    _case("one row of int8", {"gemv", "int8"}, rows=1, bits=4, accuracy=4),
    _case("a prompt of int8", {"int8"}, rows=64, bits=4, accuracy=4),
    _case("one row of floats", {"float"}, rows=1, bits=4, accuracy=0),
    _case("a prompt of floats", {"dequantized"}, rows=64, bits=4, accuracy=0),
]
