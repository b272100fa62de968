"""The process in which onnxruntime runs, so that a model can crash it without harm.

It reads calls of `Engine` methods from its parent on stdin, and answers on stdout.
"""

from __future__ import annotations

import os
import pickle
import sys

from graphpass.errors import GraphpassError, RunError
from graphpass.runtime.engine import Engine


def serve() -> None:
    # Whatever native code prints must not land among the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    engine = Engine()
    requests = os.fdopen(sys.stdin.fileno(), "rb")
    while requests.peek(1):
        method, arguments = pickle.load(requests)
        try:
            reply = getattr(engine, method)(*arguments)
        except GraphpassError as error:
            reply = error
        except MemoryError:
            reply = RunError("out of memory")
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        del arguments, reply
