"""How the time of the passes grows with the graph: python benchmarks/scaling.py"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

import graphpass

SMALL, LARGE = 5_000, 50_000
WIDTH = 64


def chain(nodes: int) -> tuple[str, str]:
    steps = ("Tanh (v{n})", "Add (v{n}, bias)", "Mul (v{n}, x)", "Transpose <perm = [0, 1]> (v{n})")
    body = (f"v{n + 1} = {steps[n % len(steps)].format(n=n)}" for n in range(nodes))
    return f"v0 = Neg (x) {' '.join(body)}", f"v{nodes}"


def fan_out(nodes: int) -> tuple[str, str]:
    count = nodes // 2
    body = (f"a{n} = LeakyRelu <alpha = {n}.5> (x) v{n} = Add (a{n}, bias)" for n in range(count))
    parts = ", ".join(f"v{n}" for n in range(count))
    return f"{' '.join(body)} y = Concat <axis = 0> ({parts})", "y"


def lstm(nodes: int) -> tuple[str, str]:
    cell = """
        t# = Constant <value_int = #> () x# = Gather (steps, t#)
        p# = Gemm (x#, w, gate_bias) q# = Gemm (h#, u) gates# = Add (p#, q#)
        i#, f#, g#, o# = Split <axis = 1, num_outputs = 4> (gates#)
        si# = Sigmoid (i#) sf# = Sigmoid (f#) tg# = Tanh (g#) so# = Sigmoid (o#)
        kept# = Mul (sf#, c#) new# = Mul (si#, tg#) c@ = Add (kept#, new#)
        tc# = Tanh (c@) h@ = Mul (so#, tc#)
    """
    count = nodes // 15
    body = (cell.replace("#", str(n)).replace("@", str(n + 1)) for n in range(count))
    return f"h0 = Neg (x) c0 = Abs (x) {' '.join(body)}", f"h{count}"


def build(graph: Callable[[int], tuple[str, str]], nodes: int) -> onnx.ModelProto:
    body, result = graph(nodes)
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]>'
        f"main (float[b,{WIDTH}] x, float[{nodes // 15},b,{WIDTH}] steps) => ({result})"
        f"{{ {body} }}"
    )
    random = np.random.default_rng(0)
    shapes = {
        "bias": [WIDTH],
        "gate_bias": [4 * WIDTH],
        "w": [WIDTH, 4 * WIDTH],
        "u": [WIDTH, 4 * WIDTH],
    }
    for name, shape in shapes.items():
        data = random.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    return model


def seconds(model: onnx.ModelProto, target: str, folder: Path) -> float:
    start = time.process_time()
    graphpass.optimize(model, folder / "out.onnx", target=target, library=False, check=False)
    return time.process_time() - start


def main() -> None:
    print(f"| Graph | Target | {SMALL:,} nodes | {LARGE:,} nodes | Ratio |")
    print("| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as name:
        for graph in (chain, fan_out, lstm):
            small, large = build(graph, SMALL), build(graph, LARGE)
            for target in ("portable", "cpu"):
                # The small graph runs before and after, so that both meet the same machine.
                first, long, last = (seconds(m, target, Path(name)) for m in (small, large, small))
                short = (first + last) / 2
                cells = f"{short:.1f} s | {long:.1f} s | {long / short:.1f}"
                print(f"| {graph.__name__} | {target} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
