"""Writes the sample models into this folder: python samples/generate.py"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

HERE = Path(__file__).parent
HEADER = '<ir_version: 10, opset_import: ["": 20]>\n'


def with_weights(text: str, shapes: Mapping[str, tuple[int, ...]]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(HEADER + text)
    random = np.random.RandomState(0)
    for name, shape in shapes.items():
        data = random.uniform(-1, 1, shape) / np.sqrt(max(shape)) + name.endswith("gain")
        model.graph.initializer.append(onnx.numpy_helper.from_array(data.astype(np.float32), name))
    onnx.checker.check_model(model, full_check=True)
    return model


def lstm(steps: int, width: int, hidden: int) -> onnx.ModelProto:
    """An LSTM layer with its loop unrolled, as exporters write a Python loop over a cell."""
    cells = "".join(
        f"""
        t{t} = Constant <value_int = {t}> ()
        x{t} = Gather (x, t{t})
        from_x{t} = Gemm <transB = 1> (x{t}, w_ih, b_ih)
        from_h{t} = Gemm <transB = 1> (h{t}, w_hh, b_hh)
        gates{t} = Add (from_x{t}, from_h{t})
        i{t}, f{t}, g{t}, o{t} = Split <axis = 1, num_outputs = 4> (gates{t})
        input{t} = Sigmoid (i{t})
        forget{t} = Sigmoid (f{t})
        candidate{t} = Tanh (g{t})
        output{t} = Sigmoid (o{t})
        kept{t} = Mul (forget{t}, c{t})
        added{t} = Mul (input{t}, candidate{t})
        c{t + 1} = Add (kept{t}, added{t})
        squashed{t} = Tanh (c{t + 1})
        h{t + 1} = Mul (output{t}, squashed{t})
        """
        for t in range(steps)
    )
    state = f"float[batch,{hidden}]"
    text = f"""
        lstm (float[{steps},batch,{width}] x, {state} h0, {state} c0)
            => ({state} h{steps}, {state} c{steps}) {{ {cells} }}
    """
    gates = 4 * hidden
    shapes = {"w_ih": (gates, width), "w_hh": (gates, hidden), "b_ih": (gates,), "b_hh": (gates,)}
    return with_weights(text, shapes)


def mlp() -> onnx.ModelProto:
    text = """
        mlp (float[batch,64] x) => (float[batch,10] probabilities) {
            wide = Gemm <transB = 1> (x, w1, b1)
            active = Relu (wide)
            normal = BatchNormalization (active, gain, shift, mean, variance_gain)
            logits = Gemm <transB = 1> (normal, w2, b2)
            probabilities = Softmax (logits)
        }
    """
    vectors = dict.fromkeys(["b1", "gain", "shift", "mean", "variance_gain"], (128,))
    return with_weights(text, {"w1": (128, 64), "w2": (10, 128), "b2": (10,), **vectors})


def transformer_block(width: int = 64, heads: int = 2) -> onnx.ModelProto:
    def linear(result: str, source: str) -> str:
        return f"""
            {result}_product = MatMul ({source}, {result}_w)
            {result} = Add ({result}_product, {result}_b)
        """

    def split_heads(name: str, order: list[int]) -> str:
        return f"""{linear(name, "normal1")}
            {name}_split = Reshape ({name}, by_head)
            {name}_heads = Transpose <perm = {order}> ({name}_split)
        """

    text = f"""
        block (float[batch,length,{width}] x, float[batch,1,1,length] bias)
            => (float[batch,length,{width}] y)
        <
            int64[4] by_head = {{0, 0, {heads}, {width // heads}}},
            int64[3] merged = {{0, 0, {width}}},
            float scale = {{{(width // heads) ** -0.5}}}
        >
        {{
            normal1 = LayerNormalization (x, norm1_gain, norm1_b)
            {split_heads("q", [0, 2, 1, 3])}
            {split_heads("k", [0, 2, 3, 1])}
            {split_heads("v", [0, 2, 1, 3])}
            products = MatMul (q_heads, k_heads)
            scaled = Mul (products, scale)
            scores = Add (scaled, bias)
            weights = Softmax (scores)
            mixed = MatMul (weights, v_heads)
            by_token = Transpose <perm = [0, 2, 1, 3]> (mixed)
            attended = Reshape (by_token, merged)
            {linear("out", "attended")}
            middle = Add (x, out)
            normal2 = LayerNormalization (middle, norm2_gain, norm2_b)
            {linear("up", "normal2")}
            active = Gelu (up)
            {linear("down", "active")}
            y = Add (middle, down)
        }}
    """
    matrices = dict.fromkeys(["q", "k", "v", "out"], (width, width))
    matrices |= {"up": (width, 4 * width), "down": (4 * width, width)}
    shapes: dict[str, tuple[int, ...]] = {f"{name}_w": shape for name, shape in matrices.items()}
    shapes |= {f"{name}_b": shape[1:] for name, shape in matrices.items()}
    shapes |= {f"norm{n}_{part}": (width,) for n in (1, 2) for part in ("gain", "b")}
    return with_weights(text, shapes)


if __name__ == "__main__":
    onnx.save(lstm(steps=32, width=128, hidden=128), HERE / "lstm.onnx")
    onnx.save(mlp(), HERE / "mlp.onnx")
    onnx.save(transformer_block(), HERE / "transformer_block.onnx")
