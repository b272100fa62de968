import numpy as np

from family_cases import Case, weights

_BODY = """
    mixed, keys, values = com.microsoft.GroupQueryAttention
        <num_heads = 9, kv_num_heads = 3, do_rotary = 1>
        (x, "", "", past_key, past_value, last, total, cos, sin)
    k = ReduceMax (keys) v = ReduceMax (values) y = Sum (mixed, k, v)
"""


def _case(name: str, algorithm: str, past: int, new: int) -> Case:
    angles, cache = weights(past + new, 32), (1, 3, past, 64)
    lengths = {
        "last": np.array([past + new - 1], np.int32),
        "total": np.array(past + new, np.int32),
    }
    return Case(
        name,
        {"groupquery/copied", "attention/shared", algorithm},
        _BODY,
        {"x": (1, new, 15 * 64), "past_key": cache, "past_value": cache},
        {**lengths, "cos": np.cos(angles), "sin": np.sin(angles)},
    )


CASES = [
    _case("a step of decoding", "attention/streamed", past=255, new=1),
    _case("a prompt", "attention/plain", past=0, new=128),
]
