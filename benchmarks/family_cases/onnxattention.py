from family_cases import Case

CASES = [
    Case(
        "a causal prompt with shared heads",
        {"onnxattention/plain", "attention/scored", "attention/shared", "attention/skipped"},
        "y = Attention <is_causal = 1> (q, k, v)",
        {"q": (1, 6, 256, 64), "k": (1, 2, 256, 64), "v": (1, 2, 256, 64)},
    ),
    Case(
        "an encoder",
        {"onnxattention/plain", "attention/plain"},
        "y = Attention <q_num_heads = 6, kv_num_heads = 6> (q, k, v)",
        dict.fromkeys("qkv", (1, 197, 384)),
    ),
]
