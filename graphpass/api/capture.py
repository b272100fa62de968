"""Capturing what a PyTorch module computes, through its own hooks and without importing torch."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import inspect
import os
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphpass.driver.claims import require_folder
from graphpass.errors import InputError
from graphpass.formats.captures import CapturedCall, Named, is_capture, write_capture
from graphpass.graph.constants import Array

_MAX_CALLS = 16


@contextlib.contextmanager
def capture(module: Any, path: str | os.PathLike[str]) -> Iterator[Path]:
    """Save the inputs and outputs of a `torch.nn.Module`, and those of every module in it.

    Call the module inside the block. `check(model, expected=path)` then compares an export with
    it, and names the first layer that differs. The file holds the first 16 calls, and only its
    owner can read it.
    """
    file = Path(path).absolute()
    require_folder(file)
    if file.exists() and not is_capture(file):
        raise InputError(f"{path} is not a capture, and would be replaced. Choose another name")
    if not hasattr(module, "named_modules"):
        raise InputError(f"capture takes a torch.nn.Module, and not a {type(module).__name__}")
    if module.training:
        warnings.warn("the module is in training mode, unlike an export. Call eval()", stacklevel=3)
    listener = _Listener()
    with contextlib.ExitStack() as hooks:
        hooks.callback(module.register_forward_pre_hook(listener.start, with_kwargs=True).remove)
        hooks.callback(module.register_forward_hook(listener.finish).remove)
        for name, inner in module.named_modules():
            if name:
                hooks.callback(inner.register_forward_hook(partial(listener.hear, name)).remove)
        yield file
    if not listener.calls:
        raise InputError("the module was not called. Write module(x), as .forward(x) runs no hook")
    write_capture(file, listener.calls)


class _Listener:
    def __init__(self) -> None:
        self.calls: list[CapturedCall] = []
        self._running: CapturedCall | None = None
        self._copies: dict[object, Array] = {}

    def start(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if len(self.calls) < _MAX_CALLS:
            bound = inspect.signature(module.forward).bind(*arguments, **keywords)
            bound.apply_defaults()
            inputs: Named = []
            for name, item in bound.arguments.items():
                if isinstance(item, bool | int | float):  # An exporter may make an input of it.
                    inputs.append((name, np.array(item)))
                elif bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                    inputs += self._arrays_in(item)
                else:
                    inputs += self._arrays_in({name: item})
            self._running = CapturedCall(inputs, [], [])

    def hear(self, name: str, module: Any, arguments: object, result: object) -> None:
        if self._running is not None:
            self._running.layers.extend((name, array) for _, array in self._arrays_in(result))

    def finish(self, module: Any, arguments: object, result: object) -> None:
        if self._running is not None:
            self.calls.append(self._running._replace(outputs=self._arrays_in(result)))
        self._running = None

    def _arrays_in(self, item: Any) -> Named:
        """Flatten as an exporter does. Only the outermost keys name tensors."""
        if hasattr(item, "detach"):
            return [("", self._copy(item))]
        if dataclasses.is_dataclass(item) and not isinstance(item, Mapping):
            item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        elif isinstance(item, tuple) and hasattr(item, "_asdict"):
            item = item._asdict()
        if isinstance(item, list | tuple):
            return [("", array) for part in item for _, array in self._arrays_in(part)]
        if not isinstance(item, Mapping):
            return []
        return [
            (str(key) if hasattr(part, "detach") else "", array)
            for key, part in item.items()
            for _, array in self._arrays_in(part)
        ]

    def _copy(self, tensor: Any) -> Array:
        """A later op may write over the tensor, and a container returns it again."""
        tensor = tensor.detach().cpu()
        if "bfloat16" in str(tensor.dtype):  # numpy has no such type.
            tensor = tensor.float()
        array = np.array(tensor.numpy(), order="C")
        key = array.dtype, array.shape, hashlib.blake2b(array.reshape(-1).data).digest()
        return self._copies.setdefault(key, array)
