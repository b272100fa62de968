"""Tokens a second for a prompt and for greedy decoding, on one thread.

The engines take turns at every step. The exit status is 1 unless each form of a model in float32
decodes the tokens that its original does.
"""

from __future__ import annotations

import abc
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
from deployed import present
from measuring import cpu_name, print_header, print_row, zoo_parser
from trials import Form

import graphpass
from graphpass.runtime.setup import Feed
from graphpass.runtime.timing import time_interleaved

MODELS = ("smollm2-decode", "smollm2-genai-int4")
_LONG_CONTEXT = 4096


class Decoder(abc.ABC):
    @abc.abstractmethod
    def restart(self) -> None: ...

    @abc.abstractmethod
    def next_token(self, tokens: Sequence[int]) -> int:
        """Append the tokens to the context, and return the likeliest one after them."""


class GrowingCache(Decoder):
    """Each step's outputs are the next one's inputs."""

    def __init__(self, session: ort.InferenceSession, empty_cache: Feed) -> None:
        self.session, self._empty = session, empty_cache
        self.restart()

    def restart(self) -> None:
        self.cache, self.length = dict(self._empty), 0

    def advance(self, tokens: Sequence[int]) -> Feed:
        start, self.length = self.length, self.length + len(tokens)
        known = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, self.length), np.int64),
            "position_ids": np.arange(start, self.length)[None],
        }
        return {v.name: known[v.name] for v in self.session.get_inputs() if v.name in known}

    def next_token(self, tokens: Sequence[int]) -> int:
        names = ["logits", *map(present, self.cache)]
        logits, *cache = self.session.run(names, self.advance(tokens) | self.cache)
        self.cache = dict(zip(self.cache, cache, strict=True))
        return int(logits[0, -1].argmax())


class SharedCache(GrowingCache):
    """IOBinding gives each past and its present one buffer, as GroupQueryAttention allows."""

    def __init__(self, session: ort.InferenceSession, empty_cache: Feed, length: int) -> None:
        super().__init__(session, empty_cache)
        self._buffers = {
            name: ort.OrtValue.ortvalue_from_numpy(
                np.zeros((*array.shape[:2], length, array.shape[3]), array.dtype)
            )
            for name, array in empty_cache.items()
        }

    def next_token(self, tokens: Sequence[int]) -> int:
        binding, feed = self.session.io_binding(), self.advance(tokens)
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        for name, buffer in self._buffers.items():
            binding.bind_ortvalue_input(name, buffer)
            binding.bind_ortvalue_output(present(name), buffer)
        self.session.run_with_iobinding(binding)
        return int(binding.get_outputs()[0].numpy()[0, -1].argmax())


class LlamaCpp(Decoder):
    def __init__(self, gguf: Path) -> None:
        import llama_cpp

        self._model = llama_cpp.Llama(str(gguf), n_threads=1, n_threads_batch=1, verbose=False)
        self._logits = partial(llama_cpp.llama_get_logits_ith, self._model.ctx, -1)

    def restart(self) -> None:
        self._model.reset()

    def next_token(self, tokens: Sequence[int]) -> int:
        self._model.eval(tokens)
        return int(np.ctypeslib.as_array(self._logits(), (self._model.n_vocab(),)).argmax())


def decode_in_turn(decoders: Mapping[str, Decoder], prompt: list[int], count: int) -> bool:
    """Print a row for each. Return whether all but llama.cpp gave the tokens of the first."""

    def read_prompt(decoder: Decoder) -> int:
        decoder.restart()
        return decoder.next_token(prompt)

    prompts = time_interleaved([partial(read_prompt, d) for d in decoders.values()], 0, 3)
    texts = {name: [read_prompt(decoder)] for name, decoder in decoders.items()}
    steps: dict[str, list[float]] = {name: [] for name in decoders}
    while len(next(iter(texts.values()))) < count:
        for name, decoder in decoders.items():
            start = time.perf_counter()
            texts[name].append(decoder.next_token(texts[name][-1:]))
            steps[name].append(time.perf_counter() - start)
    original, agree = next(iter(texts.values())), True
    for (name, text), timing in zip(texts.items(), prompts, strict=True):
        equal = next((n for n in range(count) if text[n] != original[n]), count)
        rates = len(prompt) / timing.median, 1 / statistics.median(steps[name])
        print_row(name, *(f"{rate:.0f}" for rate in rates), equal)
        agree &= equal == count or isinstance(decoders[name], LlamaCpp)
    return agree


def long_context_speedup(original: GrowingCache, optimized: GrowingCache) -> float:
    """Time one step on a cache that repeats the original's until it is long."""
    rows = np.arange(_LONG_CONTEXT) % original.length
    cache = {name: np.take(array, rows, axis=2) for name, array in original.cache.items()}
    original.length = _LONG_CONTEXT
    feed = original.advance([0]) | cache
    calls = [partial(decoder.session.run, None, feed) for decoder in (original, optimized)]
    before, after = time_interleaved(calls, 3, 7)
    return after.speedup_over(before)


def main() -> int:
    parser = zoo_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="one for each model")
    arguments = parser.parse_args()
    agree = True
    for number, name in enumerate(arguments.names or MODELS):
        source = arguments.zoo / name / "model.onnx"
        start = dict(np.load(source.with_name("inputs_1.npz")))
        prompt = start["input_ids"][0].tolist()
        empty = {key: array for key, array in start.items() if key.startswith("past")}
        with tempfile.TemporaryDirectory() as scratch:
            result = graphpass.optimize(source, scratch, check=False)
            forms = {"onnxruntime": Form(source), "graphpass": Form(result.output, result.library)}
            growing = {label: GrowingCache(form.open(1), empty) for label, form in forms.items()}
        decoders: dict[str, Decoder] = dict(growing)
        if "GroupQueryAttention" in result.ops_before:
            for label, decoder in growing.items():
                shared = SharedCache(decoder.session, empty, len(prompt) + arguments.tokens)
                decoders[f"{label}, shared cache"] = shared
        for gguf in arguments.gguf[number : number + 1]:
            decoders[f"llama.cpp, {gguf.stem}"] = LlamaCpp(gguf)
        print_header(name, f"Prompt of {len(prompt)}", "Decoding", "Tokens as in the first row")
        # One changed bit before a quantizer can move a value by a whole step.
        is_quantized = "MatMulNBits" in result.ops_before
        agree &= decode_in_turn(decoders, prompt, arguments.tokens) or is_quantized
        speedup = long_context_speedup(*growing.values())
        print(f"\nWith {_LONG_CONTEXT} cached tokens, a step is {speedup:.2f}x as fast.")
    print(f"\n{cpu_name()}. onnxruntime {ort.__version__}.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
