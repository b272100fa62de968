"""Nodes, time and memory of `--target portable` beside the peers, whose outputs it keeps."""

from __future__ import annotations

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from measuring import Cost, model_folders, print_header, print_row, run_python, zoo_parser
from peers import PEERS

from graphpass.formats.load import load_model
from graphpass.graph.walk import all_nodes

PORTABLE = ("-m", "graphpass", "optimize", "--target", "portable", "--no-check", "--no-config")
LARGE_LAYERS, LARGE_WIDTH = 38, 4096


def node_count(path: Path) -> int:
    return sum(1 for _ in all_nodes(load_model(path)))


def simplify(tool: str, folder: Path) -> tuple[int | None, Cost]:
    source, output = folder / "model.onnx", folder / f"{tool}.onnx"
    output.unlink(missing_ok=True)
    if tool == "graphpass":
        cost = run_python(*PORTABLE, source, "-o", output)
    else:
        cost = run_python(Path(__file__).with_name("peers.py"), tool, source, output)
    return node_count(output) if cost.succeeded else None, cost


def write_large_model(folder: Path) -> Path:
    """Linear layers as PyTorch stores them, with 2.5 GB of external weights."""
    layers = (
        f"t{n} = Transpose (w{n}) x{n + 1} = MatMul (x{n}, t{n})" for n in range(LARGE_LAYERS)
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> large (float[b,{LARGE_WIDTH}] x0) => '
        f"(float[b,{LARGE_WIDTH}] x{LARGE_LAYERS}) {{ {' '.join(layers)} }}"
    )
    base = np.random.default_rng(0).standard_normal((LARGE_WIDTH,) * 2, np.float32) / 64
    with (folder / "weights").open("wb") as file:
        for n in range(LARGE_LAYERS):
            tensor = model.graph.initializer.add(name=f"w{n}", data_type=1, dims=base.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {
                "location": "weights",
                "offset": file.tell(),
                "length": base.nbytes,
            }.items():
                tensor.external_data.add(key=key, value=str(value))
            np.roll(base, n).tofile(file)
    (folder / "large.onnx").write_bytes(model.SerializeToString())
    return folder / "large.onnx"


def main() -> None:
    tools = ("graphpass", *PEERS)
    print_header("Nodes, seconds, peak MB", "Input: nodes, MB", *tools, "graphpass: file MB")
    nodes: Counter[str] = Counter()
    seconds: Counter[str] = Counter()
    for folder in model_folders(zoo_parser(__doc__).parse_args()):
        results = {tool: simplify(tool, folder) for tool in tools}
        before, after = (folder / f"{name}.onnx" for name in ("model", "graphpass"))
        unchanged = node_count(before)  # It is what a tool that fails leaves its user with.
        cells = []
        for tool, (count, cost) in results.items():
            nodes[tool] += count or unchanged
            seconds[tool] += round(cost.seconds * 1000)
            cells.append(
                f"{count}, {cost.seconds:.1f}, {cost.peak_megabytes:.0f}" if count else "failed"
            )
        nodes["best"] += min(results[peer][0] or unchanged for peer in PEERS)
        source = f"{unchanged}, {before.stat().st_size / 1e6:.1f}"
        print_row(folder.name, source, *cells, f"{after.stat().st_size / 1e6:.1f}")
    print_row("Total", "", *(f"{nodes[tool]}, {seconds[tool] / 1000:.0f}" for tool in tools), "")
    print(f"\nThe best peer on each model leaves {nodes['best']} nodes in all.")
    with tempfile.TemporaryDirectory() as name:
        cost = run_python(*PORTABLE, write_large_model(Path(name)))
    assert cost.succeeded
    print(f"2.5 GB with external data: {cost.seconds:.0f} s, {cost.peak_megabytes:.0f} MB.")


if __name__ == "__main__":
    main()
