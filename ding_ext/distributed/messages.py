"""Lossless, ordered messages between two nodes. They hold tensors and plain values, and run no code."""

import contextlib
import io
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

#: Each conversation has a tag of its own, so that threads can hold several at once.
AGREEMENT, SNAPSHOTS, STEPS, _NEVER_SENT, _BATCHES = range(0, 10, 2)


def batches_tag(channel: int) -> int:
    return _BATCHES + 2 * channel


def pack(value: Any) -> torch.Tensor:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def unpack(packed: torch.Tensor) -> Any:
    return torch.load(io.BytesIO(packed.numpy().data), map_location="cpu", weights_only=True)


def break_off(group: Any) -> None:
    """Make every call that waits on a gloo group raise. Gloo has no abort, but closes all links on one timeout."""
    for node in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1)], node, _NEVER_SENT).wait(timedelta(milliseconds=1))


class Messages:
    def __init__(self, group: dist.ProcessGroupGloo) -> None:
        self._group: Any = group

    def send(self, node: int, tag: int, value: Any) -> None:
        packed = pack(value)
        self._group.send([torch.tensor([len(packed)])], node, tag).wait()
        self._group.send([packed], node, tag + 1).wait()

    def receive(self, node: int, tag: int) -> Any:
        size = torch.empty(1, dtype=torch.int64)
        self._group.recv([size], node, tag).wait()
        packed = torch.empty(int(size), dtype=torch.uint8)
        self._group.recv([packed], node, tag + 1).wait()
        return unpack(packed)
