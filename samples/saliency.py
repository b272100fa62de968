"""Shows which tokens make a text similar to another, by the gradients of MiniLM.

pip install huggingface_hub 'tokenizers<1'
python samples/saliency.py "The cat sat on the old sofa" "A kitten"
"""

from __future__ import annotations

import sys

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import graphpass

REPOSITORY, TABLE = "Xenova/all-MiniLM-L6-v2", "embeddings.word_embeddings.weight"


def main(text: str = "The cat sat on the old sofa", other: str = "A kitten") -> None:
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    stored = next(tensor for tensor in onnx.load(path).graph.initializer if tensor.name == TABLE)
    table, executor = onnx.numpy_helper.to_array(stored), graphpass.Executor(path)

    def encode(words: str) -> graphpass.Call:
        # With a table of just these tokens in their order, each position has a gradient of its own.
        rows = np.zeros_like(table)
        ids = tokenizer.encode(words).ids
        rows[: len(ids)] = table[ids]
        positions = np.arange(len(ids))[None]
        inputs = {"attention_mask": positions * 0 + 1, "token_type_ids": positions * 0}
        return executor.run({"input_ids": positions, TABLE: rows, **inputs}, requires_grad=TABLE)

    call = encode(text)
    states = call["last_hidden_state"]
    mean, target = states.mean(axis=(0, 1)), encode(other)["last_hidden_state"].mean(axis=(0, 1))
    unit, target = mean / np.linalg.norm(mean), target / np.linalg.norm(target)
    of_mean = (target - unit * (unit @ target)) / np.linalg.norm(mean)
    of_states = np.broadcast_to(of_mean / states.shape[1], states.shape)
    sizes = np.linalg.norm(call.backward({"last_hidden_state": of_states})[TABLE], axis=1)

    print(f"cosine similarity {unit @ target:.2f}")
    for token, size in list(zip(tokenizer.encode(text).tokens, sizes, strict=False))[1:-1]:
        print(f"{token:12} {size:.3f} {'#' * round(40 * size / sizes.max())}")


if __name__ == "__main__":
    main(*sys.argv[1:])
