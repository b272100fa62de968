"""A small network whose nodes are named as PyTorch's exporters name them, and its module."""

from types import SimpleNamespace

import numpy as np
from helpers import normal, parse

WIDTH, BLOCKS = 64, 3
WEIGHTS = {
    **{f"w{n}": normal(WIDTH, WIDTH, seed=n) / 8 for n in range(BLOCKS)},
    **{f"b{n}": normal(WIDTH, seed=10 + n) for n in range(BLOCKS)},
    "scale": normal(WIDTH) + 3,
    "head": normal(WIDTH, 32),
}


def network(epsilons=(1e-5,) * BLOCKS, by_metadata=False):
    steps, last = [], "x"
    for n, epsilon in enumerate(epsilons):
        norm = f"LayerNormalization <epsilon = {epsilon:.9f}>"
        steps += [
            (f"net/blocks.{n}/dense", f"p{n} = MatMul ({last}, w{n})"),
            (f"net/blocks.{n}/dense", f"d{n} = Add (p{n}, b{n})"),
            (f"net/blocks.{n}/act", f"t{n} = Tanh (d{n})"),
            (f"net/blocks.{n}", f"s{n} = Add (t{n}, {last})"),
            (f"net/blocks.{n}/norm", f"n{n} = {norm} (s{n}, scale)"),
        ]
        last = f"n{n}"
    steps.append(("net/head", f"y = MatMul ({last}, head)"))
    body = " ".join(text for _, text in steps)
    model = parse(f"g (float[n,{WIDTH}] x) => (float[n,32] y) {{ {body} }}", **WEIGHTS)
    for node, (scope, _) in zip(model.graph.node, steps, strict=True):
        node.name = f"node_{node.output[0]}" if by_metadata else f"/{scope}/{node.op_type}"
        if by_metadata:
            scopes = ["", "net", scope.replace("/", "."), node.output[0]]
            node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
            node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value="File model.py")
    return model


class Tensor:
    """This has as much of a torch.Tensor as a capture needs."""

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype

    def detach(self):
        return self

    cpu = detach

    def numpy(self):
        return self.array


class Module:
    """This has the hooks of a torch.nn.Module."""

    training = False

    def __init__(self, compute, **inner):
        self.compute, self.inner, self.before, self.after = compute, inner, [], []

    def forward(self, x):
        result = self.compute(x.array)
        return Tensor(result) if isinstance(result, np.ndarray) else result

    def __call__(self, x):
        for hook in self.before:
            hook(self, (x,), {})
        result = self.forward(x)
        for hook in self.after:
            hook(self, (x,), result)
        return result

    def named_modules(self, path=""):
        yield path, self
        for name, module in self.inner.items():
            yield from module.named_modules(f"{path}.{name}".lstrip("."))

    def register_forward_pre_hook(self, hook, with_kwargs):
        self.before.append(hook)
        return SimpleNamespace(remove=lambda: self.before.remove(hook))

    def register_forward_hook(self, hook):
        self.after.append(hook)
        return SimpleNamespace(remove=lambda: self.after.remove(hook))


def _block(n):
    def normalize(x):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(x.var(-1, keepdims=True) + np.float32(1e-5)) * WEIGHTS["scale"]

    dense = Module(lambda x: x @ WEIGHTS[f"w{n}"] + WEIGHTS[f"b{n}"])
    act = Module(lambda x: np.tanh(x, out=x))  # It works in place, as activations often do.
    norm = Module(normalize)
    return Module(
        lambda x: norm(Tensor(act(dense(Tensor(x))).array + x)), dense=dense, act=act, norm=norm
    )


def module():
    """Return what `network` was exported from, without the wrapper that has it as `net`."""
    inner = {f"blocks.{n}": _block(n) for n in range(BLOCKS)}
    inner["head"] = Module(lambda x: x @ WEIGHTS["head"])

    def forward(x):
        tensor = Tensor(x)
        for each in inner.values():
            tensor = each(tensor)
        return {"logits": tensor, "cache": None}

    return Module(forward, **inner)
