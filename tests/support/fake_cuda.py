"""A CUDA provider for the worker process, with the messages and habits of onnxruntime's own.

It computes on the CPU. A library's CUDA kernels run through the bridge, in `cuda_host`.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime as ort
from warm_python import python

from graphpass.libraries.manifest import has_kernels_for
from graphpass.runtime import sessions

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_NOT_ON_CUDA = {"Det", "Multinomial"}
_PREFIX = "[ONNXRuntimeError] : 1 : FAIL : "
_WHERE = (
    "/onnxruntime_src/onnxruntime/core/providers/cuda/cuda_call.cc:129 std::conditional_t<THRW, "
    "void, onnxruntime::common::Status> onnxruntime::CudaCall(ERRTYPE, const char*, const char*, "
    "SUCCTYPE, const char*, const char*, int) [with ERRTYPE = cudaError; bool THRW = true] "
)


def failure(code, text):
    return f"{_WHERE}CUDA failure {code}: {text} ; GPU=0 ; hostname=box ; file=a.cc ; line=1"


def use(monkeypatch, **habits):
    """Give this thread a new worker with the fake in it, and return the file that logs its calls.

    `opening` and `running` are errors for models with an op of the type `on`. `log` is what the
    provider prints as it fails to load. `wrong` swaps one op type for another.
    """
    habits["calls"] = str(Path("calls.jsonl").absolute())
    monkeypatch.setenv("FAKE_CUDA", json.dumps(habits))
    bootstrap = sessions._BOOTSTRAP.replace(
        "from graphpass", "import fake_cuda; fake_cuda.install(); from graphpass"
    )
    monkeypatch.setattr(sessions, "sys", SimpleNamespace(executable=python(), path=sys.path))
    monkeypatch.setattr(sessions, "_BOOTSTRAP", bootstrap)
    monkeypatch.setattr(sessions._per_thread, "worker", None, raising=False)
    return lambda kind: [
        c for c in map(json.loads, Path(habits["calls"]).read_text().splitlines()) if c[0] == kind
    ]


_RealSession, _RealOptions = ort.InferenceSession, ort.SessionOptions
_habits = json.loads(os.environ.get("FAKE_CUDA", "{}"))
_state = SimpleNamespace(poison=None)


def install():
    ort.get_available_providers = lambda: [CUDA, CPU]
    ort.preload_dlls = lambda: None
    ort.cuda_version = "13.0"
    ort.SessionOptions, ort.InferenceSession = Options, open_session


def _log(*call):
    with Path(_habits["calls"]).open("a") as file:
        print(json.dumps(call), file=file)


class Options(_RealOptions):
    """Which half of a library counts is known only once the providers are."""

    libraries = ()

    def register_custom_ops_library(self, path):
        self.libraries += (Path(path),)


def open_session(model, options, providers, enable_fallback):
    if providers[0] != CPU and "log" not in _habits:
        return Session(model, options, providers[0][1])
    if providers[0] != CPU:
        os.write(2, _habits["log"].encode())
    for library in options.libraries:
        _RealOptions.register_custom_ops_library(options, str(library))
    return _RealSession(model, options, providers=[CPU])


class Session:
    def __init__(self, source, options, settings):
        model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
        self._settings = settings
        self._is_hit = any(node.op_type == _habits.get("on") for node in model.graph.node)
        _log("open", os.getpid(), settings, len(options.libraries))
        if int(settings["device_id"]) >= _habits.get("devices", 1):
            raise RuntimeError(failure(101, "invalid device ordinal"))
        self._fail("opening")
        self._has_cpu_groups = False
        for library in options.libraries:
            if has_kernels_for(library, "cuda"):
                import cuda_host

                library = cuda_host.bridge().to(library)
            else:
                self._has_cpu_groups = True
            _RealOptions.register_custom_ops_library(options, str(library))
        nodes = [new for node in model.graph.node for new in self._as_on_cuda(node)]
        model.graph.ClearField("node")
        model.graph.node.extend(nodes)
        self._real = _RealSession(model.SerializeToString(), options, providers=[CPU])

    def _as_on_cuda(self, node):
        if node.op_type == "Dropout":  # It has another generator.
            for attribute in node.attribute:
                attribute.i += 1
        node.op_type = _habits.get("wrong", {}).get(node.op_type, node.op_type)
        # float16 has the precision of TF32, and float32 is how the CPU can do bfloat16.
        through = [10, 1] if self._settings["use_tf32"] == "1" else []
        if node.op_type != "MatMul" or not (through or _habits.get("bfloat16")):
            yield node
            return
        result = node.output[0]
        for index in range(2):
            for to in through or [1]:
                name = f"{result}/{index}/{to}"
                yield onnx.helper.make_node("Cast", [node.input[index]], [name], to=to)
                node.input[index] = name
        node.output[0] = f"{result}/product"
        yield node
        yield onnx.helper.make_node("Cast", node.output, [result], to=1 if through else 16)

    def _fail(self, moment):
        message = _state.poison or (self._is_hit and _habits.get(moment))
        if message and "CUDA failure 700" in message:
            _state.poison = message
        if message:
            raise RuntimeError(_PREFIX + message)

    def __getattr__(self, name):
        return getattr(self._real, name)

    def get_providers(self):
        return [CUDA, CPU]

    def get_provider_options(self):
        return {CUDA: self._settings}

    def get_provider_graph_assignment_info(self):
        nodes = [n for p in self._real.get_provider_graph_assignment_info() for n in p.get_nodes()]
        for node in nodes:
            is_cpu_group = node.domain.startswith("graphpass") and self._has_cpu_groups
            provider = CPU if is_cpu_group or node.op_type in _NOT_ON_CUDA else CUDA
            yield SimpleNamespace(ep_name=provider, get_nodes=lambda node=node: [node])

    def run(self, names, feed, options=None):
        self._fail("running")
        _log("run")
        return self._real.run(names, feed, options)

    def io_binding(self):
        binding = self._real.io_binding()

        def bind_output(name, kind, number):
            _log("bind", kind, number)
            type(binding).bind_output(binding, name)

        binding.bind_output = bind_output
        return binding
