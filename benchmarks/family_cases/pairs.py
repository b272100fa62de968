import numpy as np

from family_cases import Case

PRODUCT = "t = Transpose <perm = [0, 2, 1]> (x) all = MatMul (x, t)"


def below_diagonal(rows: int) -> np.typing.NDArray[np.int64]:
    return np.stack(np.tril_indices(rows, -1), axis=1).astype(np.int64)


CASES = [
    Case(
        "features of candidates",
        {"pairs/picked"},
        f"{PRODUCT} flat = Flatten (all) y = Gather <axis = 1> (flat, places)",
        {"x": (256, 27, 32)},
        {"places": below_diagonal(27) @ np.array([27, 1])},
    ),
    Case(
        "short rows, picked with the batch last",
        {"pairs/picked"},
        f"""{PRODUCT} last = Transpose <perm = [1, 2, 0]> (all)
        picked = GatherND (last, places) y = Transpose (picked)""",
        {"x": (33, 9, 10)},
        {"places": below_diagonal(9)},
    ),
]
