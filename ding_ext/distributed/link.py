"""A socket that carries lines of JSON. Links carry introductions and signs of life, never tensors."""

import contextlib
import json
import socket
import threading
from typing import Any

_LONGEST_LINE = 1 << 20
#: A host that loses power closes no socket. The kernel gives up on it after this long without an acknowledgement.
_UNACKNOWLEDGED_MS = 20_000


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(5)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
        self._socket = connection
        self.address: str = connection.getsockname()[0]
        self._unread = b""
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, **message: Any) -> None:
        """A broken link is not reported here: its reader finds out."""
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]] | None:
        """The whole messages that have arrived, or None once the link is closed. Call it when it is readable."""
        try:
            received = self._socket.recv(1 << 16)
            *lines, self._unread = (self._unread + received).split(b"\n")
            messages = [json.loads(line) for line in lines]
        except (OSError, ValueError):
            return None
        sound = len(self._unread) < _LONGEST_LINE and all(isinstance(message, dict) for message in messages)
        return messages if received and sound else None

    def close(self) -> None:
        self._socket.close()
