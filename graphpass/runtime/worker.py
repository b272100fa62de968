"""The process in which onnxruntime runs, so that a model can crash it without harm.

It reads calls of `Engine` methods from its parent on stdin, and answers on stdout.
"""

from __future__ import annotations

import os
import pickle
import queue
import sys
import threading
from typing import Any, NoReturn

from graphpass.errors import GraphpassError, RunError
from graphpass.runtime.engine import Engine


def serve() -> NoReturn:
    # Whatever native code prints must not land among the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    engine = Engine()
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    while True:
        method, arguments = requests.get()
        try:
            reply = getattr(engine, method)(*arguments)
        except GraphpassError as error:
            reply = error
        except MemoryError:
            reply = RunError("out of memory")
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        del arguments, reply


def _listen(requests: queue.SimpleQueue[Any]) -> NoReturn:
    """The pipe closes however the parent ends, and then this process ends, even in a run."""
    try:
        pipe = os.fdopen(sys.stdin.fileno(), "rb")
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(0)
