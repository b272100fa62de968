import numpy as np

from family_cases import Case, weights

_PROJECTION = {"w": weights(384, 1152, terms=384), "b": weights(1152)}

CASES = [
    Case(
        "no mask",
        {"selfattention/plain", "matmul/direct", "attention/plain"},
        "y = com.microsoft.Attention <num_heads = 6> (x, w, b)",
        {"x": (1, 128, 384)},
        _PROJECTION,
    ),
    Case(
        "a padded batch",
        {"selfattention/masked", "matmul/direct", "attention/plain"},
        "y = com.microsoft.Attention <num_heads = 12> (x, w, b, lengths)",
        {"x": (3, 40, 384)},
        {**_PROJECTION, "lengths": np.array([40, 7, 23], np.int32)},
    ),
]
