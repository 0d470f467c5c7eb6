"""Two learners on one host add up their gradients in shared memory, and signal over a socket of their own.

Gloo hands every message to a background thread. When each learner keeps a core busy, that adds one or two
milliseconds to each exchange, which is as much as a second learner gains on networks of the usual size.
"""

import contextlib
import itertools
import mmap
import os
import secrets
import select
import socket
import time
from collections.abc import Sequence
from typing import Any

import torch

_SECONDS_TO_MEET = 60
#: A longer exchange goes in parts of this size.
_SLOT_BYTES = 2 << 20
#: How long to look for the other's signal before sleeping. Waking takes longer than most waits do.
_SECONDS_AWAKE = 0.003


class Pair:
    def __init__(self, first: bool, host: str, store: Any) -> None:
        """`host` is this node's own address. The two find each other through torch.distributed's store."""
        if first:
            memory = open(os.memfd_create("ding_ext-pair"), "r+b")  # noqa: SIM115
            with memory, socket.create_server((host, 0)) as listener:
                memory.truncate(4 * _SLOT_BYTES)
                shared = mmap.mmap(memory.fileno(), 0)
                listener.settimeout(_SECONDS_TO_MEET)
                token, path = secrets.token_hex(16), f"/proc/{os.getpid()}/fd/{memory.fileno()}"
                store.set("pair", f"{host} {listener.getsockname()[1]} {token} {path}")
                self._socket = _accept(listener, token.encode())
        else:
            address, port, token, path = store.get("pair").decode().split()
            with open(path, "r+b") as memory:
                shared = mmap.mmap(memory.fileno(), 0)
            self._socket = socket.create_connection((address, int(port)), _SECONDS_TO_MEET)
            self._socket.sendall(token.encode())
        self._socket.settimeout(None)  # the watchdog sets the deadlines
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._signals = select.poll()
        self._signals.register(self._socket, select.POLLIN)
        # Two pairs of slots take turns, so that one learner never writes what the other is still reading.
        slots = torch.frombuffer(shared, dtype=torch.uint8).view(2, 2, _SLOT_BYTES)
        self._turns = itertools.cycle([(each[int(first)], each[int(not first)]) for each in slots])

    def all_reduce(self, values: torch.Tensor) -> None:
        """Both get the same bits, as a + b is b + a."""
        for part in [values] if values.nbytes <= _SLOT_BYTES else values.split(_SLOT_BYTES // values.element_size()):
            own, theirs = (slot[: part.nbytes].view(part.dtype) for slot in next(self._turns))
            own.copy_(part)
            self._meet()
            part += theirs

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """Up to eight flags, in the signal itself."""
        own = sum(flag << place for place, flag in enumerate(flags))
        either = own | self._meet(own)
        return [bool(either >> place & 1) for place in range(len(flags))]

    def _meet(self, byte: int = 0) -> int:
        try:
            self._socket.sendall(bytes([byte]))
            until = time.monotonic() + _SECONDS_AWAKE
            while not self._signals.poll(0) and time.monotonic() < until:
                os.sched_yield()
            if not (theirs := self._socket.recv(1)):
                raise ConnectionError("it is closed")
            return theirs[0]
        except OSError as error:
            raise RuntimeError(f"The connection to the other learner failed: {error}") from error  # as gloo would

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
