import numpy as np

from family_cases import Case, weights

# The inputs are floats, so some of them are made into ids of both signs.
IDS = "bounded = Tanh (noise) spread = Mul (bounded, reach) ids = Cast <to = 7> (spread)"
REACH = {"reach": np.array(900, np.float32)}

CASES = [
    Case(
        "stacked on dense features",
        {"pointwise", "lookup/joined"},
        f"{IDS} rows = Gather (table, ids) y = Concat <axis = 1> (dense, rows)",
        {"noise": (256, 26), "dense": (256, 1, 32)},
        {"table": weights(1000, 32), **REACH},
    ),
    Case(
        "short rows, flattened between others",
        {"pointwise", "lookup/joined"},
        f"""{IDS} rows = Gather (table, ids) flat = Flatten (rows)
        y = Concat <axis = -1> (dense, flat, dense)""",
        {"noise": (33, 7), "dense": (33, 13)},
        {"table": weights(1000, 10), **REACH},
    ),
]
