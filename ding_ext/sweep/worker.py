"""Imports DI-engine once, and forks for each `ding-ext` command of a sweep: python -m ding_ext.sweep.worker SOCKET

It never starts CUDA or a thread pool, which would not work in a fork. The sweep's own process may have.
"""

import contextlib
import gc
import importlib
import os
import runpy
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

from filelock import FileLock

from ding_ext.quiet import import_quietly

#: What every run needs besides DI-engine. Our algorithms are left out, as a user's modules must come before them.
_SHARED = ("torch._dynamo", "tensorboardX", "ding_ext.data.formats.load")
_SECONDS_TO_SAVE = 30
_TICK = 0.05
#: A name to answer by, the run's folder, the file for its output, a GPU's index or None, and the command's arguments.
Order = tuple[int, str, str, str | None, list[str]]


def serve(sweep: Connection) -> Order | None:
    """Answer each order with its name and its exit code. It returns the order in a fork, and None once all is over."""
    names: dict[int, int] = {}
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            if sweep.poll(_TICK):
                order = sweep.recv()
                if not (pid := os.fork()):
                    return order
                names[pid] = order[0]
            for ended in _ended(names):
                sweep.send(ended)
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    while names and time.monotonic() < deadline:
        time.sleep(_TICK)
        _ended(names)
    for pid in names:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    return None


def _ended(names: dict[int, int]) -> list[tuple[int, int]]:
    """Remove the forks that have ended, and return their names and exit codes."""
    found = [os.waitpid(pid, os.WNOHANG) for pid in names]
    return [(names.pop(pid), os.waitstatus_to_exitcode(status)) for pid, status in found if pid]


def _carry_out(run: str, output: str, gpu: str | None, arguments: list[str]) -> None:
    os.setsid()
    with open(output, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    sys.argv[1:] = arguments
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    with FileLock(Path(run, ".sweep.lock")):  # the run of a sweep that was killed may still be saving
        runpy.run_module("ding_ext", run_name="__main__")


def _stop_with_the_sweep() -> None:
    """Its end closes our input, however it came about. A run that is stopped saves itself."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _import_shared() -> None:
    """With that variable set, a library that asks whether there is a GPU does not start CUDA."""
    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    was_set = name in os.environ
    os.environ.setdefault(name, "1")
    import_quietly()
    for module in _SHARED:
        importlib.import_module(module)
    if not was_set:
        del os.environ[name]
    gc.freeze()  # or each fork's first collection would copy every page


if __name__ == "__main__":
    _import_shared()
    with Connection(int(sys.argv[1])) as connection:
        mine = serve(connection)
    if mine is not None:
        _carry_out(*mine[1:])
