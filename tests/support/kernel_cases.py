"""Running generated kernels side by side with the model that they came from."""

import contextlib
import ctypes
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from helpers import assert_same, open_session

import graphpass

AWKWARD = (0, 1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 23, 25, 47, 49, 127, 129)
"""Empty, one, primes, and one off each size of a vector or a tile."""


@contextlib.contextmanager
def naming_shapes(feed):
    """A test loops over many sizes, so a failure says at which it was."""
    try:
        yield
    except BaseException as error:  # pytest's own failures are no `Exception`
        error.add_note(f"shapes: { {name: array.shape for name, array in feed.items()} }")
        raise


def variants_run(library):
    """Return the variants that have run since the last call."""
    take_trace = ctypes.CDLL(str(library.absolute())).graphpass_take_trace
    take_trace.restype = ctypes.c_char_p
    return {name.decode() for name in iter(take_trace, None)}


class Kernels:
    """A model runs in three ways: as it was, by its bodies, and by its kernels."""

    def __init__(self, model, arch, bridge=None, **options):
        """With a bridge, `session` runs the library's CUDA kernels, and `on_cpu` the others."""
        result = graphpass.optimize(model, "out.onnx", check=False, arch=arch, **options)
        assert result.arch.endswith(arch), result.notes
        graph = onnx.load("out.onnx").graph
        # A Reshape to zeros only renames the dims that several inputs of a case share.
        zeros = {t.name for t in graph.initializer if not onnx.numpy_helper.to_array(t).any()}
        nodes = (n for n in graph.node if n.op_type != "Reshape" or n.input[1] not in zeros)
        self.ops = Counter(node.op_type.partition("_")[0] for node in nodes)
        self.original = open_session(model)
        self.bodies = open_session("out.onnx")
        self.session = self.on_cpu = open_session("out.onnx", result.library, threads=2)
        if bridge is not None:
            self.session = open_session("out.onnx", bridge.to(result.library))
        self._library = result.library.absolute()

    def variants_run(self):
        return variants_run(self._library)

    def agree(self, feed, callers=1, runs=None):
        """The kernels and the bodies give what the original does, from several threads at once.

        With `runs`, exactly these variants do the work.
        """
        with naming_shapes(feed), ThreadPoolExecutor(callers) as pool:
            if runs is not None:
                self.variants_run()
            expected = self.original.run(None, feed)
            assert_same(self.bodies.run(None, feed), expected)
            each = pool.map if callers > 1 else map
            for results in each(lambda _: self.session.run(None, feed), range(callers**2)):
                assert_same(results, expected)
            if runs is not None:
                assert (ran := self.variants_run()) == runs, f"{ran} ran, and not {runs}"

    def agree_in_place(self, feed, source, result, shift=0):
        """The output `result` is bound to the buffer of the input `source`, `shift` items on."""
        names = [output.name for output in self.original.get_outputs()]
        expected = dict(zip(names, self.original.run(None, feed), strict=True))
        before, after = feed[source], expected[result]
        buffer = np.zeros(max(before.size, after.size + shift), np.float32)
        buffer[: before.size] = before.ravel()
        written = buffer[shift : shift + after.size].reshape(after.shape)
        binding = self.session.io_binding()
        for name, array in (feed | {source: buffer[: before.size].reshape(before.shape)}).items():
            binding.bind_cpu_input(name, array)
        for name in names:
            if name == result:
                binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(written))
            else:
                binding.bind_output(name)
        with naming_shapes(feed):
            self.session.run_with_iobinding(binding)
            assert_same(binding.copy_outputs_to_cpu(), list(expected.values()))
            assert_same(written, after)

    def refuse(self, feed):
        for session in (self.original, self.session):
            with naming_shapes(feed), pytest.raises(Exception, match="ONNXRuntimeError"):
                session.run(None, feed)
