from family_cases import Case, weights

CASES = [
    Case(
        "residual and layer norm",
        {"rows"},
        "s = Add (x, skip) y = LayerNormalization (s, gain, gain)",
        {"x": (128, 768), "skip": (128, 768)},
        {"gain": weights(768)},
    ),
    Case(
        "instance norm",
        {"rows"},
        "n = InstanceNormalization (x, gain, gain) y = Relu (n)",
        {"x": (1, 32, 64, 64)},
        {"gain": weights(32)},
    ),
    Case(
        "masked softmax",
        {"rows"},
        "s = Add (x, mask) y = Softmax (s)",
        {"x": (12, 128, 128), "mask": (1, 1, 128)},
    ),
    Case(
        "instance norm of small maps",
        {"rows", "rows/across"},
        "n = InstanceNormalization (x, gain, gain) y = Relu (n)",
        {"x": (4, 512, 7, 7)},
        {"gain": weights(512)},
    ),
]
