"""What the learners do together, on torch.distributed's default group."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ding_ext.distributed.messages import pack, unpack
from ding_ext.distributed.pair import Pair
from ding_ext.errors import JobError

_GLOO_BESIDE: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Learners:
    """With no default group there is one learner, and nothing is sent."""

    def __init__(
        self, waiting: Callable[[], AbstractContextManager[Any]] = nullcontext, pair: Pair | None = None
    ) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self._waiting, self._pair = waiting, pair
        self._last_on_gpu: Any = None

    def all_reduce(self, values: torch.Tensor) -> None:
        """Replace the flat `values` by the sum over learners, with the same bits on each."""
        with self._waiting():
            if not values.is_cpu:
                self._last_on_gpu = dist.all_reduce(values, async_op=True)
                self._last_on_gpu.wait()  # under NCCL the stream waits, and this thread goes on
            elif self._pair is not None:
                self._pair.all_reduce(values)
            else:
                dist.all_reduce(values, group=_group_for_cpu())

    def exchanging(self) -> bool:
        """Say whether the GPU has yet to finish the last exchange. Any thread may ask."""
        return self._last_on_gpu is not None and not self._last_on_gpu.is_completed()

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any learner has raised it."""
        if self.count == 1:
            return list(flags)
        if self._pair is not None:
            with self._waiting():
                return self._pair.any(flags)
        votes = torch.tensor(flags, dtype=torch.float32)
        self.all_reduce(votes)
        return [vote > 0 for vote in votes.tolist()]

    def counts(self, own: int) -> list[int]:
        """Each learner's number."""
        if self.count == 1:
            return [own]
        numbers = torch.zeros(self.count, dtype=torch.float32)
        numbers[self.rank] = own
        self.all_reduce(numbers)
        return numbers.long().tolist()

    def copy_first(self, values: torch.Tensor) -> None:
        with self._waiting():
            dist.broadcast(values, 0, group=_group_for_cpu() if values.is_cpu else None)

    def from_rank(self, rank: int, value: Any) -> Any:
        """The value that one learner passes, on all."""
        if self.count == 1:
            return value
        packed = pack(value) if rank == self.rank else torch.empty(0, dtype=torch.uint8)
        size = torch.tensor(len(packed))
        with self._waiting():
            dist.broadcast(size, rank, group=_group_for_cpu())
            packed = packed if rank == self.rank else packed.new_empty(int(size))
            dist.broadcast(packed, rank, group=_group_for_cpu())
        return value if rank == self.rank else unpack(packed)

    def from_all(self, value: Any) -> list[Any]:
        return [self.from_rank(rank, value) for rank in range(self.count)]


def refuse_lone_ranks() -> None:
    """Each process that torchrun starts would train by itself, and all would write one folder."""
    size = int(os.environ.get("WORLD_SIZE") or 1) if "LOCAL_RANK" in os.environ else 1
    if size > 1 and not dist.is_initialized():
        raise JobError(
            f"torchrun started {size} processes, but they have not joined. In a script, call "
            "torch.distributed.init_process_group() before task.run. `ding-ext train` takes --learners instead."
        )


def _group_for_cpu() -> Any:
    """A script's own group may have NCCL alone, whatever its backend is called. It then gets gloo beside it."""
    if "cpu:" in dist.get_backend_config():
        return None
    if dist.group.WORLD not in _GLOO_BESIDE:
        _GLOO_BESIDE[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _GLOO_BESIDE[dist.group.WORLD]
