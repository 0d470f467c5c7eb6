"""Starts training, in this process or as a job on this host."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

from ding_ext.cli import console
from ding_ext.cli.request import Given, Request
from ding_ext.data.formats.addresses import for_children
from ding_ext.data.formats.paths import located
from ding_ext.errors import SettingError, describe
from ding_ext.settings import lookup, merged

#: Once a node has failed, how long the others have to leave by themselves.
_GRACE = 8.0


def start(request: Request, counts: dict[str, int]) -> None:
    size = sum(counts.values())
    console.limit_threads(size)
    given = request.given()  # most mistakes show here, before anything slow
    if given.chooses:
        return _choose(request, given, size)
    if counts["collectors"] and not lookup(given.cfg, "offline.online_steps"):
        raise SettingError("--collectors take online steps. Add --online-steps N.")
    located(lookup(given.cfg, "policy.collect.data_path"))
    if request.device == "cpu" and size > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or each process of a job would take up room on a GPU
    console.print_lines([f"Loading DI-engine and the log, for the run in {given.cfg['exp_name']}."])
    if size > 1:
        if (until := lookup(given.cfg, "offline.until")) is not None:  # so that all nodes read the same rows
            request = replace(request, overrides=merged(request.overrides, {"offline": {"until": until}}))
        sys.exit(_launch(request, counts, size))
    _training(request, given, counts)()


def _choose(request: Request, given: Given, size: int) -> None:
    if size > 1:
        raise SettingError("With no --policy, each core trains a candidate of its own. Name one to train it as a job.")
    if paths := lookup(given.cfg, "policy.collect.data_path"):
        located(paths)
    console.print_lines([f"Loading DI-engine and the log, for the run in {given.cfg['exp_name']}."])
    console.import_di_engine()
    console.import_own([*request.imports, *lookup(given.cfg, "policy.import_names", default=[])])
    from ding_ext.cli.choose import choose
    from ding_ext.cli.sweep import leaving_on_sigterm

    with leaving_on_sigterm():
        choose(request, given)


def _training(request: Request, given: Given, counts: dict[str, int]) -> Callable[[], None]:
    """Users' modules are imported before our algorithms, so that the names which they register stay theirs."""
    console.import_di_engine()
    for names in ("policy.import_names", "policy.model.import_names"):
        console.import_own(lookup(given.cfg, names, default=[]))
    from ding_ext.cli.train import read_logs, train

    def read_and_train() -> None:
        console.uses_cuda(request.device)
        train(request, given, read_logs(request, given), counts)

    return read_and_train


def _launch(request: Request, counts: dict[str, int], size: int) -> int:
    """As ditask would, but the router's sockets are files in a private folder, and signals are passed on."""
    os.environ.update(for_children())
    context = multiprocessing.get_context("spawn")
    sockets = tempfile.mkdtemp(prefix="ding_ext-", dir="/tmp" if os.path.isdir("/tmp") else None)  # a short path
    inbox, outbox = context.Pipe(duplex=False)
    nodes = [context.Process(target=_node, args=(node, request, counts, sockets, outbox)) for node in range(size)]

    def pass_on(number: int, _: Any) -> None:
        for node in nodes:
            if node.pid is not None and node.exitcode is None:
                os.kill(node.pid, number)

    try:
        for node in nodes:
            node.start()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, pass_on)
        return _supervise(nodes, inbox)
    finally:
        for node in nodes:
            if node.pid is not None:
                node.kill()
                node.join()
        shutil.rmtree(sockets, ignore_errors=True)


def _supervise(nodes: list[Any], inbox: Connection) -> int:
    """Wait for the nodes. If any fails, say why once, and give the exit code."""
    reports: list[tuple[int, str]] = []
    deadline: float | None = None
    running = nodes
    while running and (deadline is None or time.monotonic() < deadline):
        wait([inbox, *(node.sentinel for node in running)], None if deadline is None else deadline - time.monotonic())
        running = [node for node in running if node.exitcode is None]
        if deadline is None and any(node.exitcode for node in nodes):
            deadline = time.monotonic() + _GRACE
        while inbox.poll():
            reports.append(inbox.recv())
    if deadline is None:
        return 0
    for index, node in enumerate(nodes):
        if node.exitcode is not None and node.exitcode < 0:
            reports.append((1, f"Node {index} was ended by {signal.Signals(-node.exitcode).name}."))
    if reports:
        # Once the job has formed, its verdict names the node as well as the cause.
        verdicts = (text for _, text in reports if text.startswith(("Node ", "Stopped")))
        console.say("error", next(verdicts, reports[0][1]))
    return max((code for code, _ in reports), default=1)


def _node(node: int, request: Request, counts: dict[str, int], sockets: str, outbox: Connection) -> None:
    code = 0
    try:
        console.show_warnings(node == 0)
        train = _training(request, request.given(), counts)
        from ding_ext.distributed.router import run_as_node

        run_as_node(node, sum(counts.values()), sockets, train)
    except BaseException as error:
        code, text = console.exit_code(error), console.message_of(error)
        if isinstance(error, KeyboardInterrupt):
            code, text = 130, "Stopped by SIGINT before training began."
        elif not isinstance(error, console.EXPECTED):
            traceback.print_exc()
            text = f"Node {node} failed: {describe(error)}"
        try:
            outbox.send((code, text))
        except OSError:  # the launcher is gone, so that nobody else will speak or tidy up
            shutil.rmtree(sockets, ignore_errors=True)
            if node == 0:
                console.say("error", text)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(code)  # after a failure, threads may be left waiting for a peer
