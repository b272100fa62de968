"""Trains a small LSTM to give the mean of a sequence: python samples/train_lstm.py"""

from __future__ import annotations

import numpy as np
import onnx
from generate import lstm

import graphpass

STEPS, WIDTH, HIDDEN, BATCH = 8, 4, 16, 64
RATE, MOMENTUM = 1.0, 0.9


def main() -> None:
    model = lstm(STEPS, WIDTH, HIDDEN)
    executor = graphpass.Executor(model, threads=1)
    weights = {t.name: onnx.numpy_helper.to_array(t).copy() for t in model.graph.initializer}
    velocity = {name: np.zeros_like(data) for name, data in weights.items()}
    state, last = np.zeros((BATCH, HIDDEN), np.float32), f"h{STEPS}"
    random = np.random.default_rng(0)
    for step in range(301):
        x = random.uniform(-1, 1, (STEPS, BATCH, WIDTH)).astype(np.float32)
        call = executor.run({"x": x, "h0": state, "c0": state, **weights}, requires_grad=weights)
        error = np.zeros_like(state)
        error[:, :WIDTH] = call[last][:, :WIDTH] - x.mean(axis=0)
        for name, gradient in call.backward({last: 2 * error / BATCH}).items():
            velocity[name] = MOMENTUM * velocity[name] + gradient
            weights[name] -= RATE * velocity[name]
        if step % 50 == 0:
            print(f"step {step:3}  loss {np.square(error).sum() / BATCH:.5f}")


if __name__ == "__main__":
    main()
