"""Graphs that are wide enough to take the paths which keep the passes linear."""

from helpers import normal, op_counts, optimize_and_compare, parse


def test_a_node_with_over_a_thousand_inputs():
    body = " ".join(
        f"i{n} = Identity (x) v{n} = LeakyRelu <alpha = {n % 7}.5> (i{n})" for n in range(1100)
    )
    parts = ", ".join(f"v{n}" for n in range(1100))
    model = parse(f"g (float[a] x) => (y) {{ {body} y = Concat <axis = 0> ({parts}) }}")
    optimize_and_compare(model, [{"x": normal(5)}], target="portable")
    assert op_counts() == {"LeakyRelu": 7, "Concat": 1}


def test_a_broadcast_of_very_many_unknown_sizes():
    inputs = ", ".join(f"float[d{n}] x{n}" for n in range(140))
    body = " ".join(f"s{n + 1} = Add (s{n}, x{n})" for n in range(140))
    model = parse(
        f"g ({inputs}) => (y, size) {{ s0 = Neg (x0) {body} y = Neg (s140) size = Shape (y) }}"
    )
    feeds = [{f"x{n}": normal(3 if n == wide else 1) for n in range(140)} for wide in (0, 128, 139)]
    optimize_and_compare(model, feeds, target="portable")


def test_a_chain_of_concats_is_flattened_in_one_step():
    body = " ".join(f"y{n + 1} = Concat <axis = 0> (y{n}, y0)" for n in range(50))
    model = parse(f"g (float[a] y0) => (y50) {{ {body} }}")
    result = optimize_and_compare(model, [{"y0": normal(2)}], passes="chains")
    assert op_counts() == {"Concat": 1}
    assert result.passes[0].counts == {"chains shortened": 1}
