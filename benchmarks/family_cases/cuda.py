"""The cases of the target cuda, with one for each entry point of each family."""

from dataclasses import replace

from family_cases import Case, pointwise, rows, weights

_GELU, _GATE, _CELL, _CHANNELS_LAST, _SMALL_GATE = pointwise.CASES
_LAYER_NORM, _INSTANCE_NORM, _SOFTMAX, _SMALL_MAPS = rows.CASES


def _resized(case: Case, name: str, variant: str, **shapes: tuple[int, ...]) -> Case:
    return replace(case, name=name, variants={variant}, inputs=shapes)


CASES = [
    *(replace(case, variants={"vector"}) for case in (_GELU, _GATE, _CELL, _SMALL_GATE)),
    *(replace(case, variants={"vector"}) for case in (_LAYER_NORM, _INSTANCE_NORM, _SOFTMAX)),
    *(replace(case, variants={"scalar"}) for case in (_CHANNELS_LAST, _SMALL_MAPS)),
    Case(
        "five axes that do not collapse",
        {"wide"},
        "s = Add (x, other) t = Tanh (s) y = Mul (t, gain)",
        {"x": (3, 4, 5, 6, 7), "other": (3, 1, 5, 1, 7)},
        {"gain": weights(4, 1, 6, 1)},
    ),
    _resized(_SOFTMAX, "softmax of long rows", "long", x=(2, 3, 8200), mask=(1, 1, 8200)),
    _resized(_SOFTMAX, "softmax of long, odd rows", "wide", x=(2, 3, 5003), mask=(2, 1, 5003)),
]

TIMED = [
    _resized(_CELL, "LSTM cell, 8 x 256", "vector", x=(8, 1024), h=(8, 1024), c=(8, 256)),
    _resized(_CELL, "LSTM cell, 64 x 512", "vector", x=(64, 2048), h=(64, 2048), c=(64, 512)),
    _resized(
        _CELL,
        "LSTM cell, 16384 x 1024",
        "vector",
        x=(16384, 4096),
        h=(16384, 4096),
        c=(16384, 1024),
    ),
    _resized(_GELU, "bias and Gelu, 128 x 1536", "vector", x=(128, 1536)),
    _resized(_GELU, "bias and Gelu, 65536 x 1536", "vector", x=(65536, 1536)),
    _resized(
        _GATE, "gate by channel, odd maps", "scalar", x=(256, 96, 57, 57), gate=(256, 96, 1, 1)
    ),
    _resized(
        _SOFTMAX, "masked softmax, 12 x 128 x 128", "vector", x=(12, 128, 128), mask=(1, 1, 128)
    ),
    _resized(
        _SOFTMAX, "masked softmax, 384 x 512 x 512", "vector", x=(384, 512, 512), mask=(384, 1, 512)
    ),
    _resized(
        _SOFTMAX, "masked softmax, 2048 x 197 x 197", "scalar", x=(2048, 197, 197), mask=(1, 1, 197)
    ),
    _resized(
        _SOFTMAX, "masked softmax, 2048 x 32000", "long", x=(1, 2048, 32000), mask=(1, 1, 32000)
    ),
    _resized(
        _LAYER_NORM,
        "residual and layer norm, 65536 x 768",
        "vector",
        x=(65536, 768),
        skip=(65536, 768),
    ),
]
"""benchmarks/gpu.py times these. The large ones are several times the size of a GPU's cache."""
