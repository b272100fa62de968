"""Recording the inputs with which a program calls its models."""

from __future__ import annotations

import contextlib
import os
import random
import threading
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path

from graphpass.errors import InputError
from graphpass.formats.recording import MAX_BYTES, Sample, sample_for, start_recording
from graphpass.runtime.listening import Call, Keep, listening

_RANK_BITS, _MAX_PROBLEMS = 24, 8


@contextlib.contextmanager
def record(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Save a sample of the inputs of every onnxruntime session that runs inside the block.

    `--inputs` takes the folder as it is. It holds up to 16 sets for each model, of all the sizes
    that were seen, and only its owner can read it. A later block adds to it.

    A call that cannot be saved runs all the same, and a warning follows the block.
    """
    start_recording(path := Path(folder).absolute())
    recorder = _Recorder(path)
    with listening(recorder.hear):
        yield path
    # A warning during a run could be an error, and stop it.
    for problem in recorder.problems:
        warnings.warn(f"a call was not recorded: {problem}", stacklevel=3)
    if not recorder.has_heard:
        warnings.warn(f"no session was seen to run, so {folder} got no inputs", stacklevel=3)


class _Recorder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._random = folder, random.SystemRandom()
        self._samples: weakref.WeakKeyDictionary[object, Sample] = weakref.WeakKeyDictionary()
        self._locks: dict[int, threading.Lock] = {}
        """Each process has its own, as a fork may copy one while it is held."""
        self.problems: dict[str, None] = {}
        self.has_heard = False

    def hear(self, call: Call) -> Keep | None:
        self.has_heard = True
        with self._alone():
            if not (arrays := call.arrays()):
                return None
            for name, array in arrays.items():
                if array.dtype.kind == "V":
                    raise InputError(f"the input {name!r} has a type that numpy cannot save")
            if sum(array.nbytes for array in arrays.values()) > MAX_BYTES:
                raise InputError(f"its inputs take over {MAX_BYTES >> 20} MiB")
            if call.session not in self._samples:
                model = call.model or repr(sorted(arrays)).encode()
                self._samples[call.session] = sample_for(self._folder, model)
            sample, rank = self._samples[call.session], self._random.getrandbits(_RANK_BITS)
            if not sample.has_room_for(arrays, rank):
                return None
            # A run may write its outputs over its inputs.
            copies = {name: array.copy() for name, array in arrays.items()}

            def keep() -> None:
                with self._alone():
                    sample.add(copies, rank)

            return keep
        return None

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Nothing that goes wrong with a recording may stop the program's own run."""
        try:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                yield
        except Exception as error:
            if len(self.problems) < _MAX_PROBLEMS:
                self.problems[str(error)] = None
