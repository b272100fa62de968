"""Listening to the runs of every onnxruntime session in this process, whoever has opened it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnxruntime as ort

from graphpass.errors import InputError
from graphpass.runtime.setup import Feed

Keep: TypeAlias = Callable[[], None]
Listener: TypeAlias = Callable[["Call"], Keep | None]
"""It hears of a run before that starts. What it returns is called if the run succeeds."""

_RUNS = {
    "run": "input_feed",
    "run_async": "input_feed",
    "run_with_ort_values": "input_dict_ort_values",
}
_BINDINGS = ("bind_cpu_input", "bind_ortvalue_input", "bind_input", "clear_binding_inputs")

_lock = threading.Lock()
_listeners: list[Listener] = []
_patches = contextlib.ExitStack()
_bound: weakref.WeakKeyDictionary[ort.IOBinding, dict[str, Any]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Buffer:
    """An input that was bound by its address. The fields are those of `bind_input`."""

    device_type: str
    device_id: int
    element_type: Any
    shape: Any
    buffer_ptr: int


@dataclass(frozen=True)
class Call:
    session: ort.InferenceSession
    given: Mapping[str, Any]

    @property
    def model(self) -> str | bytes | None:
        """The path from which the session was opened, or else the model itself."""
        return getattr(self.session, "_model_path", None) or getattr(
            self.session, "_model_bytes", None
        )

    def arrays(self) -> Feed:
        """Return the inputs, which may change once the run starts, or raise `InputError`."""
        declared = {each.name: each.type for each in self.session.get_inputs()}
        for name, kind in declared.items():
            if name not in self.given and not kind.startswith("optional"):
                raise InputError(
                    f"the input {name!r} is missing, or was bound before the recording"
                )
        return {name: _array(name, data, declared.get(name)) for name, data in self.given.items()}


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    with _lock:
        if not _listeners:
            _install()
        _listeners.append(listener)
    try:
        yield
    finally:
        with _lock:
            _listeners.remove(listener)
            if not _listeners:
                _patches.close()
                _bound.clear()


def _install() -> None:
    for name, parameter in _RUNS.items():
        _patch(ort.InferenceSession, name, functools.partial(_running, parameter))
    _patch(ort.InferenceSession, "run_with_iobinding", functools.partial(_running, "iobinding"))
    for name in _BINDINGS:
        _patch(ort.IOBinding, name, _binding)


def _patch(owner: type, name: str, around: Callable[[dict[str, Any], Keep], Any]) -> None:
    """`around` gets the arguments by name, and a function that makes the original call."""
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def method(*arguments: Any, **keywords: Any) -> Any:
        named = signature.bind(*arguments, **keywords).arguments
        return around(named, lambda: original(*arguments, **keywords))

    if name in vars(owner):
        _patches.callback(setattr, owner, name, original)
    else:
        _patches.callback(delattr, owner, name)
    setattr(owner, name, method)


def _running(parameter: str, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
    given = arguments[parameter]
    call = Call(arguments["self"], _bound.get(given, {}) if parameter == "iobinding" else given)
    pending = [listener(call) for listener in list(_listeners)]
    results = run()
    for keep in filter(None, pending):
        keep()
    return results


def _binding(arguments: dict[str, Any], bind: Callable[[], Any]) -> Any:
    result, inputs = bind(), _bound.setdefault(arguments.pop("self"), {})
    if not arguments:
        inputs.clear()
    elif "buffer_ptr" in arguments:
        name = arguments.pop("name")
        inputs[name] = _Buffer(**arguments)
    else:
        name, data = arguments.values()
        inputs[name] = data
    return result


def _array(name: str, data: Any, declared: str | None) -> Any:
    if isinstance(data, _Buffer):
        return _view(name, data)
    if isinstance(data, ort.OrtValue) and data.is_tensor():
        return data.numpy()
    if isinstance(data, np.ndarray | np.generic):
        return np.asarray(data)
    if declared is None or not declared.startswith("tensor("):
        raise InputError(f"the input {name!r} is not a tensor")
    element = onnx.TensorProto.DataType.Value(declared[len("tensor(") : -1].upper())
    return np.asarray(data, onnx.helper.tensor_dtype_to_np_dtype(element))


def _view(name: str, buffer: _Buffer) -> Any:
    if buffer.device_type != "cpu":
        raise InputError(f"the input {name!r} is bound to a device's memory. Turn IO binding off")
    kind = buffer.element_type
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind) if isinstance(kind, int) else kind)
    size = int(np.prod(buffer.shape, dtype=np.int64)) * dtype.itemsize
    memory = (ctypes.c_char * size).from_address(buffer.buffer_ptr) if size else b""
    return np.frombuffer(memoryview(memory), dtype).reshape(buffer.shape)
