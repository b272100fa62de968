import numpy as np

from family_cases import Case, weights

TURN = """
    x = Transpose <perm = [0, 2, 1, 3]> (heads)
    first, second = Split <axis = -1, num_outputs = 2> (x)
    opposite = Neg (second) turned = Concat <axis = -1> (opposite, first)
    by_cos = Mul (x, cos) by_sin = Mul (turned, sin)
"""

CASES = [
    Case(
        "queries of a prompt",
        {"rotary/plain"},
        f"{TURN} y = Add (by_cos, by_sin)",
        {"heads": (1, 128, 9, 64)},
        {"cos": np.cos(weights(128, 64)), "sin": np.sin(weights(128, 64))},
    ),
    Case(
        "a key for the cache",
        {"rotary/appended"},
        f"{TURN} new = Add (by_cos, by_sin) y = Concat <axis = 2> (past, new)",
        {
            "heads": (1, 1, 3, 64),
            "cos": (1, 1, 1, 64),
            "sin": (1, 1, 1, 64),
            "past": (1, 3, 255, 64),
        },
    ),
]
