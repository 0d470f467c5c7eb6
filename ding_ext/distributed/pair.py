"""Two learners on one host add up their gradients over a socket of their own.

Gloo hands every message to a background thread. When each learner keeps a core busy, that adds one or two
milliseconds to each exchange, which is as much as a second learner gains on networks of the usual size.
"""

from __future__ import annotations

import contextlib
import secrets
import socket
from typing import Any

import torch

_SECONDS_TO_MEET = 60


class Pair:
    def __init__(self, first: bool, host: str, store: Any) -> None:
        """`host` is this node's own address. The two find each other through torch.distributed's store."""
        self._first = first
        if first:
            with socket.create_server((host, 0)) as listener:
                listener.settimeout(_SECONDS_TO_MEET)
                token = secrets.token_hex(16).encode()
                store.set("pair", b"%s %d %s" % (host.encode(), listener.getsockname()[1], token))
                self._socket = _accept(listener, token)
        else:
            address, port, token = store.get("pair").split()
            self._socket = socket.create_connection((address.decode(), int(port)), _SECONDS_TO_MEET)
            self._socket.sendall(token)
        self._socket.settimeout(None)  # the watchdog sets the deadlines
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def all_reduce(self, values: torch.Tensor) -> None:
        """Both get the same bits, as a + b is b + a."""
        theirs = torch.empty_like(values)
        try:
            if self._first:
                self._socket.sendall(_bytes(values))
            unfilled = _bytes(theirs)
            while len(unfilled):
                if not (count := self._socket.recv_into(unfilled, 0, socket.MSG_WAITALL)):
                    raise ConnectionError("it is closed")
                unfilled = unfilled[count:]
            if not self._first:
                self._socket.sendall(_bytes(values))
        except OSError as error:
            raise RuntimeError(f"The connection to the other learner failed: {error}") from error  # as gloo would
        values += theirs

    def break_off(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


def _accept(listener: socket.socket, token: bytes) -> socket.socket:
    while True:
        connection = listener.accept()[0]
        connection.settimeout(5)
        with contextlib.suppress(OSError):
            if connection.recv(len(token)) == token:
                return connection
        connection.close()


def _bytes(values: torch.Tensor) -> memoryview:
    return values.view(torch.uint8).numpy().data
