"""What we need of DI-engine's router, and it keeps private."""

import logging
import socket
from collections.abc import Callable

from ding.framework import Parallel


def listening_host(router: Parallel) -> str:
    """Return the address that ditask was told to listen on, so that the job listens on no other."""
    protocol, _, place = getattr(router._mq, "listen_to", "").partition("://")
    if protocol == "ipc":
        return "127.0.0.1"
    return place.rpartition(":")[0] if protocol == "tcp" else socket.gethostname()


def attached_host(router: Parallel) -> str:
    """Return the host that this node was told to attach to. It leads to a node 0 that listens on all addresses."""
    places = getattr(router._mq, "attach_to", ())
    return places[0].removeprefix("tcp://").rpartition(":")[0] if places else socket.gethostname()


def run_as_node(node: int, size: int, sockets: str, main: Callable[[], None]) -> None:
    """Run `main` as a ditask worker would, on a router whose sockets are files in a folder of our choice."""
    options = dict(node_id=node, local_id=node, n_parallel_workers=size, startup_interval=0)
    places = dict(listen_to=f"ipc://{sockets}/{node}", attach_to=[f"ipc://{sockets}/0"] if node else [])
    logging.getLogger("pynng").setLevel(logging.CRITICAL)  # it logs an error when it dials first, then dials again
    Parallel._subprocess_runner({**options, **places}, (main, (), {}))
