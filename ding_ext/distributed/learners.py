"""What the learners do together, on torch.distributed's default group."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from ding_ext.distributed.messages import pack, unpack
from ding_ext.distributed.pair import Pair


class Learners:
    """With no default group there is one learner, and nothing is sent."""

    def __init__(
        self, waiting: Callable[[], AbstractContextManager[Any]] = nullcontext, pair: Pair | None = None
    ) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self._waiting, self._pair = waiting, pair
        # A group that the user's script started may have NCCL alone, which takes no CPU tensors.
        self._device = "cuda" if joined and dist.get_backend() == "nccl" else "cpu"

    def all_reduce(self, values: torch.Tensor) -> None:
        """Replace the flat `values` by the sum over learners, with the same bits on each."""
        with self._waiting():
            if self._pair is not None and values.is_cpu:
                self._pair.all_reduce(values)
            else:
                dist.all_reduce(values)

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any learner has raised it."""
        if self.count == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.float32, device=self._device)
        self.all_reduce(votes)
        return [vote > 0 for vote in votes.tolist()]

    def counts(self, own: int) -> list[int]:
        """Each learner's number."""
        if self.count == 1:
            return [own]
        numbers = torch.zeros(self.count, dtype=torch.float32, device=self._device)
        numbers[self.rank] = own
        self.all_reduce(numbers)
        return numbers.long().tolist()

    def copy_first(self, values: torch.Tensor) -> None:
        with self._waiting():
            dist.broadcast(values, 0)

    def from_rank(self, rank: int, value: Any) -> Any:
        """The value that one learner passes, on all."""
        if self.count == 1:
            return value
        packed = (pack(value) if rank == self.rank else torch.empty(0, dtype=torch.uint8)).to(self._device)
        size = torch.tensor(len(packed), device=self._device)
        with self._waiting():
            dist.broadcast(size, rank)
            packed = packed if rank == self.rank else packed.new_empty(int(size))
            dist.broadcast(packed, rank)
        return value if rank == self.rank else unpack(packed.cpu())

    def from_all(self, value: Any) -> list[Any]:
        return [self.from_rank(rank, value) for rank in range(self.count)]
