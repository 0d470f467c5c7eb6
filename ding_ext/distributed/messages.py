"""Lossless, ordered messages between two nodes. They hold tensors and plain values, and run no code."""

from __future__ import annotations

import io
from typing import Any

import torch
import torch.distributed as dist

#: Each conversation has a tag of its own, so that threads can hold several at once.
AGREEMENT, BATCHES, SNAPSHOTS, FAREWELL = range(0, 8, 2)


def pack(value: Any) -> torch.Tensor:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def unpack(packed: torch.Tensor) -> Any:
    return torch.load(io.BytesIO(packed.numpy().data), map_location="cpu", weights_only=True)


class Messages:
    def __init__(self, group: dist.ProcessGroupGloo) -> None:
        self._group: Any = group

    def send(self, node: int, tag: int, value: Any) -> None:
        packed = pack(value)
        self._group.send([torch.tensor([self._group.rank(), len(packed)])], node, tag).wait()
        self._group.send([packed], node, tag + 1).wait()

    def receive(self, node: int, tag: int) -> Any:
        header = torch.empty(2, dtype=torch.int64)
        self._group.recv([header], node, tag).wait()
        return self._body(header, tag)

    def receive_any(self, tag: int) -> tuple[int, Any]:
        header = torch.empty(2, dtype=torch.int64)
        self._group.recv_anysource([header], tag).wait()
        return int(header[0]), self._body(header, tag)

    def _body(self, header: torch.Tensor, tag: int) -> Any:
        node, size = header.tolist()
        packed = torch.empty(size, dtype=torch.uint8)
        self._group.recv([packed], node, tag + 1).wait()
        return unpack(packed)
