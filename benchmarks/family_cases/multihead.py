from family_cases import Case, weights

CASES = [
    Case(
        "an encoder",
        {"multihead/biased", "attention/plain"},
        "y = com.microsoft.MultiHeadAttention <num_heads = 6> (q, k, v, b)",
        dict.fromkeys("qkv", (1, 197, 384)),
        {"b": weights(1152)},
    ),
    Case(
        "cross-attention of one token",
        {"multihead/plain", "attention/streamed"},
        "y = com.microsoft.MultiHeadAttention <num_heads = 8> (q, k, v)",
        {"q": (1, 1, 512), "k": (1, 300, 512), "v": (1, 300, 512)},
    ),
]
