"""Forks a local Ray's workers from a server process that has already imported their modules.

Ray runs this file in place of its two worker scripts, once per worker, so it imports only the standard library.
`compat.run_fork_server` installs it.
"""

import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

_SOCKET_VARIABLE = "ECTSEARCH_FORK_SOCKET"
_SCRIPT_DIRECTORY_VARIABLE = "ECTSEARCH_RAY_SCRIPTS"
_OUTPUT_DESCRIPTORS = [1, 2]
_RAY_MODULES = ("ray.data", "ray.tune", "ray.train.v2.api.data_parallel_trainer")
_TRAINING_MODULES = ("ray.train.torch", "torch._dynamo", "sklearn.metrics")  # torch's optimizers import torch._dynamo


@contextmanager
def start_server(private_directory: Path, script_directory: Path, gpu_count: int) -> Iterator[dict[str, str]]:
    """Run the server until the context exits.

    Args:
        private_directory: Directory for the server's socket, accessible only to the user.
        script_directory: Directory of Ray's original worker scripts.
        gpu_count: If positive, the server does not import torch.

    Yields:
        The environment variables that Ray's processes need in order to use the server.
    """
    # CUDA cannot be used after a fork, and whether an import initializes it depends on the installed packages.
    modules = [*_RAY_MODULES, *(() if gpu_count else _TRAINING_MODULES)]
    socket_path = str(private_directory / "fork")
    with socket.create_server(socket_path, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-P", __file__, "serve", str(listener.fileno()), *modules],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    with server:
        try:
            yield {_SOCKET_VARIABLE: socket_path, _SCRIPT_DIRECTORY_VARIABLE: str(script_directory)}
        finally:
            server.kill()


def _launch_worker(arguments: list[str]) -> None:
    # The arguments of setup_worker.py include the path of the worker script, which is this file.
    script_name = "setup_worker.py" if __file__ in arguments else "default_worker.py"
    command = [str(Path(os.environ[_SCRIPT_DIRECTORY_VARIABLE], script_name)), *arguments]
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[_SOCKET_VARIABLE])
        socket.send_fds(connection, [b"."], _OUTPUT_DESCRIPTORS)
        connection.sendall(json.dumps([command, dict(os.environ)]).encode())
        connection.shutdown(socket.SHUT_WR)
        if connection.recv(1):
            return
    # The server was killed, possibly by the out-of-memory killer. Start the worker without it.
    os.execv(sys.executable, [sys.executable, *command])


def _fork_per_connection(listener: socket.socket) -> socket.socket:
    """Return the accepted connection in each child process. Never returns in the parent."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # prevents zombie processes
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()


def _serve_requests(listener: socket.socket, modules: list[str]) -> None:
    gc.disable()
    for module in modules:
        import_module(module)
    gc.freeze()  # garbage collection in a child would otherwise copy the shared pages
    gc.enable()
    with _fork_per_connection(listener) as connection, connection.makefile("rb") as request:
        received_descriptors = socket.recv_fds(connection, 1, len(_OUTPUT_DESCRIPTORS))[1]
        for received_descriptor, output_descriptor in zip(received_descriptors, _OUTPUT_DESCRIPTORS, strict=True):
            os.dup2(received_descriptor, output_descriptor)
            os.close(received_descriptor)
        sys.argv, environment = json.load(request)
        connection.sendall(b".")
    os.setpgid(0, 0)  # the raylet kills a worker's entire process group
    os.environ.clear()
    os.environ.update(environment)
    import_module("numpy.random").seed()  # for user-defined models; the trainer seeds torch
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        _serve_requests(socket.socket(fileno=int(sys.argv[2])), sys.argv[3:])
    else:
        _launch_worker(sys.argv[1:])
