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
]
