"""What recommenders are made of: lookups in many tables, and the products of their features."""

import numpy as np
import pytest
from family_cases.pairs import PRODUCT, below_diagonal
from helpers import normal, parse

FIELDS = 6


def lookups(lengths, width):
    columns = [f"c{i}" for i in range(FIELDS)]
    gathers = " ".join(f"r{i} = Gather (t{i}, c{i})" for i in range(FIELDS))
    text = f"""g (int64[n,{FIELDS}] ids, float[m,1,{width}] x) => (y) {{
        {", ".join(columns)} = Split <axis = 1, num_outputs = {FIELDS}> (ids) {gathers}
        y = Concat <axis = 1> (x, {", ".join(f"r{i}" for i in range(FIELDS))})
    }}"""
    return parse(text, **{f"t{i}": normal(n, width, seed=i) for i, n in enumerate(lengths)})


@pytest.mark.parametrize(
    ("lengths", "width"), [([7] * FIELDS, 20), ([7, 3, 9, 1, 7, 4], 7)], ids=["joined", "apart"]
)
def test_each_id_stays_in_its_own_table(build, lengths, width):
    kernels, ends = build(lookups(lengths, width)), np.array(lengths)
    assert kernels.ops["Split"] == (len(set(lengths)) > 1)
    for items in (0, 1, 17, 1500):
        ids = np.random.default_rng(items).integers(-ends, ends, (items, FIELDS))
        kernels.agree({"ids": ids, "x": normal(items, 1, width)}, runs={"lookup/joined"})

    # The huge ones would wrap around into the table, if they were multiplied as they are.
    for outside in (lengths[2], -lengths[2] - 1, 2**31, -(2**32) + 1, -(2**63), 2**64 // 6 + 1):
        feed = {"ids": np.zeros((9, FIELDS), np.int64), "x": normal(9, 1, width)}
        feed["ids"][4, 2] = outside
        kernels.refuse(feed)
        with pytest.raises(Exception, match="out of data bounds"):
            kernels.bodies.run(None, feed)
    kernels.refuse({"ids": np.zeros((2, FIELDS), np.int64), "x": normal(3, 1, width)})


@pytest.mark.parametrize("width", [17, 48, 64])
def test_a_nan_reaches_only_the_pairs_of_its_row(build, width):
    text = f"""g (float[n,7,{width}] x) => (y) {{
        {PRODUCT} flat = Flatten (all) y = Gather <axis = 1> (flat, places)
    }}"""
    kernels = build(parse(text, places=below_diagonal(7) @ [7, 1]))
    for items in (0, 1, 3000):
        x = normal(items, 7, width) / 4
        x[:1, 2, -1] = np.nan
        kernels.agree({"x": x}, runs={"pairs/picked"})
