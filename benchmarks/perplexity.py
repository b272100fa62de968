"""What a budget means for a language model: SmolLM2's perplexity and next tokens at each precision.

The text is the language reference that comes with Python. graphpass chooses on other text.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from deployed import SMOLLM2
from measuring import print_header, print_row
from trials import Form
from zoo import hub_file

import graphpass

_WINDOW = 256


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path, help="the folder that zoo.py wrote")
    parser.add_argument("--windows", type=int, default=16, help=f"of {_WINDOW} tokens each")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(hub_file(SMOLLM2, "tokenizer.json")))
    texts = (
        tokenizer.encode(" ".join(text.split())).ids for text in dict.fromkeys(topics.values())
    )
    windows = np.array([ids[:_WINDOW] for ids in texts if len(ids) >= _WINDOW][: arguments.windows])
    source = arguments.zoo / "smollm2-135m" / "model.onnx"
    print_header("Bits", f"Perplexity on {windows[:, 1:].size} tokens", "Same next token")
    first = None
    for bits in (32, 16, 8):
        with tempfile.TemporaryDirectory() as scratch:
            form, inputs = Form(source), source.with_name("inputs_0.npz")
            if bits < 32:
                result = graphpass.optimize(
                    source, scratch, precision=bits, inputs=inputs, check=False
                )
                form = Form(result.output, result.library)
            session = form.open(threads=0)
        losses, tokens = [], []
        for ids in windows:
            known = {"input_ids": ids[None], "attention_mask": np.ones_like(ids[None])}
            logits = session.run(None, {v.name: known[v.name] for v in session.get_inputs()})[0][0]
            shifted = logits[:-1] - logits[:-1].max(axis=1, keepdims=True)
            losses.append(
                np.log(np.exp(shifted).sum(axis=1)) - shifted[range(_WINDOW - 1), ids[1:]]
            )
            tokens.append(shifted.argmax(axis=1))
        first = np.array(tokens) if first is None else first
        print_row(bits, f"{np.exp(np.mean(losses)):.3f}", f"{np.mean(first == tokens):.2%}")


if __name__ == "__main__":
    main()
