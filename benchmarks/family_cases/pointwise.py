from family_cases import Case, weights

_LSTM_CELL = """
    gates = Add (x, h)
    i, f, g, o = Split <axis = 1, num_outputs = 4> (gates)
    admit = Sigmoid (i) forget = Sigmoid (f) candidate = Tanh (g) emit = Sigmoid (o)
    kept = Mul (forget, c) new = Mul (admit, candidate) cell = Add (kept, new)
    squashed = Tanh (cell) y = Mul (emit, squashed)
"""

CASES = [
    Case(
        "bias and Gelu",
        {"pointwise"},
        "s = Add (x, b) y = Gelu (s)",
        {"x": (128, 1536)},
        {"b": weights(1536)},
    ),
    Case(
        "gate by channel",
        {"pointwise"},
        "g = Mul (x, gate) y = HardSwish (g)",
        {"x": (1, 96, 28, 28), "gate": (1, 96, 1, 1)},
    ),
    Case("LSTM cell", {"pointwise"}, _LSTM_CELL, {"x": (8, 1024), "h": (8, 1024), "c": (8, 256)}),
    Case(
        "three channels last",
        {"pointwise", "pointwise/staged"},
        "s = Sub (x, mean) y = Mul (s, gain)",
        {"x": (1, 224, 224, 3)},
        {"mean": weights(3), "gain": weights(1, 3)},
    ),
    Case(
        "gate of a small map",
        {"pointwise", "hoisted"},
        "g = Sigmoid (gate) y = Mul (x, g)",
        {"x": (1, 16, 16, 16), "gate": (1, 16, 1, 1)},
    ),
]
