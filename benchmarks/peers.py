"""Runs another optimizer with its default settings: python benchmarks/peers.py PEER IN OUT"""

from __future__ import annotations

import sys

PEERS = ("onnxslim", "onnxsim", "onnxoptimizer", "onnxscript")


def optimize(peer: str, source: str, output: str) -> None:
    import onnx

    if peer == "onnxslim":
        import onnxslim

        onnx.save(onnxslim.slim(source), output)
    elif peer == "onnxsim":
        import onnxsim

        onnx.save(onnxsim.simplify(source)[0], output)
    elif peer == "onnxoptimizer":
        import onnxoptimizer

        onnx.save(onnxoptimizer.optimize(onnx.load(source)), output)
    else:
        import onnx_ir as ir
        from onnxscript import optimizer

        ir.save(optimizer.optimize(ir.load(source)), output)


if __name__ == "__main__":
    optimize(*sys.argv[1:])
