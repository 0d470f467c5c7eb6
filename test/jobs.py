"""Starts ditask and ding-ext processes, on loopback.

A new interpreter takes seconds to import DI-engine, so most are forked from one that has. With `fresh=True` the
command and each of its workers start as a user's would.
"""

import atexit
import contextlib
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch

BIN = Path(sys.executable).parent
#: ditask's own function. Behind its script, each helper process of its pool would import DI-engine too.
DITASK = [sys.executable, "-c", "from ding.entry.cli_ditask import cli_ditask; cli_ditask()"]

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["ding.entry.cli_ditask", "ding_ext.cli.train", "torch._dynamo", "tensorboardX"])


class _Forked:
    """As much of Popen as the tests need."""

    def __init__(self, *arguments):
        self._process = _FORKS.Process(target=_run_forked, args=arguments)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)


def _run_forked(main, arguments, cwd, output, environment):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    with open(output, "a") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    sys.argv = [main.__name__, *arguments]
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # ditask removes its sockets there


def forked_ditask():
    from ding.entry.cli_ditask import cli_ditask
    from ding.framework import parallel

    pool = parallel.WorkerPool
    parallel.WorkerPool = lambda **options: pool(**{**options, "start_method": "fork"})
    cli_ditask()


def forked_ding_ext():
    from ding_ext.cli import main, start

    start.multiprocessing = SimpleNamespace(get_context=lambda _: multiprocessing.get_context("fork"))
    main.main()


class Command:
    """A process whose descendants are remembered, so that a test can see that none is left, and end any that is.

    The first argument is a program, or a function to call in a fork with the rest as `sys.argv`.
    """

    def __init__(self, *arguments, cwd=".", **environment):
        self._output = Path(cwd).absolute() / f"output-{time.monotonic_ns()}"
        environment = {name: value for name, value in {**os.environ, **environment}.items() if value is not None}
        with self._output.open("w") as output:
            if callable(arguments[0]):
                words = list(map(str, arguments[1:]))
                self.process = _Forked(arguments[0], words, self._output.parent, self._output, environment)
            else:
                words = list(map(str, arguments))
                self.process = subprocess.Popen(words, cwd=cwd, stdout=output, stderr=output, env=environment)
        self.family = {psutil.Process(self.process.pid)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.alive():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._output.read_text()

    def alive(self):
        self.process.poll()
        found = []
        for process in list(self.family):
            with contextlib.suppress(psutil.Error):
                self.family.update(process.children(recursive=True))
                found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return found

    def wait_until(self, condition, seconds=200):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.output
            assert self.alive() or condition(), self.output
            time.sleep(0.1)

    def wait(self, seconds=250):
        """The exit code, once the process and all that it started have ended."""
        self.wait_until(lambda: not self.alive(), seconds)
        return self.process.wait()


def ditask(jobs, workers, *flags, cwd=".", entry="job_entry.main", fresh=False):
    """Without flags, one command on socket files."""
    listing = Path(cwd).absolute() / f"jobs-{time.monotonic_ns()}.json"
    listing.write_text(json.dumps(jobs))
    entry = ["--package", Path(__file__).parent, "--main", entry, "--startup-interval", 0]
    flags = flags or ["--protocol", "ipc", "--topology", "star"]
    program = DITASK if fresh else [forked_ditask]
    return Command(*program, *entry, "--parallel-workers", workers, *flags, cwd=cwd, JOBS=str(listing))


def run_ditask(jobs, workers, cwd="."):
    with ditask(jobs, workers, cwd=cwd) as command:
        assert command.wait() == 0, command.output


def joined(first_id, ports):
    """The flags of one of several commands, where node N listens on ports[N]."""
    flags = ["--protocol", "tcp", "--address", "127.0.0.1", "--topology", "star", "--node-ids", first_id]
    flags += ["--ports", ",".join(map(str, ports[first_id:]))]
    return flags + ["--attach-to", f"tcp://127.0.0.1:{ports[0]}"] * bool(first_id)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def result(out, node, cwd="."):
    return torch.load(Path(cwd) / f"{out}-{node}.pt")


def ding_ext(*arguments, fresh=False, **environment):
    return Command(BIN / "ding-ext" if fresh else forked_ding_ext, *arguments, **environment)
