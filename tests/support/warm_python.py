"""A stand-in for `python` that forks from a process which has imported onnx already.

A new interpreter takes a second for that. The fork is a process of its own, with the caller's
streams, folder and environment. Tests of how an interpreter starts need `sys.executable` itself.
"""

import marshal
import os
import signal
import socket
import sys

_STREAMS = (0, 1, 2)
_paths = {}


def python(**variables):
    """Return the path of a program that takes `-c`, `-m` or a script, as Python does.

    `variables` are those that Python reads only as it starts. Each set takes a new interpreter.
    """
    if (key := tuple(variables.items())) not in _paths:
        _paths[key] = _start_server(variables) if sys.platform == "linux" else sys.executable
    return _paths[key]


def _start_server(variables):
    # The client runs this file too, and should import little.
    import atexit
    import shlex
    import subprocess
    import tempfile
    from pathlib import Path

    folder = tempfile.TemporaryDirectory()
    program, address = Path(folder.name, "python"), f"{folder.name}/socket"
    client = shlex.join([sys.executable, "-I", "-S", __file__, "call", address])
    program.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    program.chmod(0o755)
    command = [sys.executable, __file__, "serve", address, program]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen(command, **pipes, env=os.environ | variables)
    assert server.stdout.readline(), "the server has not started"
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)
    return str(program)


def _call(address, *arguments):
    """Hand the work to a fork, and end as that does."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        request = list(map(os.fsencode, arguments)), dict(os.environb), os.getcwdb()  # noqa: PTH109
        socket.send_fds(server, [marshal.dumps(request)], _STREAMS)
        for stream in _STREAMS:  # A pipe ends only once nobody holds it.
            os.close(stream)
        status = int(server.recv(16))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def _serve(address):
    """Serve until stdin closes. Only a fork returns, with the arguments that it has to run."""
    import gc
    import importlib
    import select

    gc.disable()
    for module in ("cli.main", "api.commands", "driver.optimize", "driver.check", "runtime.worker"):
        importlib.import_module(f"graphpass.{module}")
    gc.freeze()  # A collection would make each fork copy every page.
    gc.enable()
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address)
    listener.listen()
    print("ready", flush=True)
    forks = {}  # Each has a pipe that ends when it does.
    while sys.stdin not in (ready := select.select([sys.stdin, listener, *forks], [], [])[0]):
        for pipe in forks.keys() & ready:
            process, client = forks.pop(pipe)
            os.close(pipe)
            _report(os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]), client)
        if listener in ready:
            client = listener.accept()[0]
            request, streams, *_ = socket.recv_fds(client, 2**18, len(_STREAMS))
            pipe, held = os.pipe()
            if not (process := os.fork()):
                for each in (listener, client, *(client for _, client in forks.values())):
                    each.close()
                return _take_over(streams, *marshal.loads(request))
            forks[pipe] = process, client
            for descriptor in (held, *streams):
                os.close(descriptor)
    for process, _ in forks.values():
        os.kill(process, signal.SIGKILL)
        os.waitpid(process, 0)
    os._exit(0)


def _report(status, client):
    import contextlib

    with client, contextlib.suppress(OSError):  # The client may have been killed.
        client.send(str(status).encode())


def _take_over(streams, arguments, environment, folder):
    for stream, target in zip(streams, _STREAMS, strict=True):
        os.dup2(stream, target)
        os.close(stream)
    os.environ.clear()
    os.environb.update(environment)
    os.chdir(folder)
    sys.modules["tempfile"].tempdir = None  # The fork may have another $TMPDIR.
    return [os.fsdecode(argument) for argument in arguments if argument != b"-P"]


def _run(first, *rest):
    import runpy

    if first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        sys.path[0] = os.path.dirname(first)  # noqa: PTH120
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "call":
        _call(*sys.argv[2:])
    sys.executable = sys.argv[3]  # What a fork starts is warm too.
    _run(*_serve(sys.argv[2]))
