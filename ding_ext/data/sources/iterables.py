"""Batches from anything that can be iterated again: a list, a torch IterableDataset or DataLoader, Ray Data."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from ding_ext.data.table import Table, rows_in, table_of
from ding_ext.deadline import Deadline
from ding_ext.errors import DataError, SettingError

_END = object()


def yields_batches(source: Any) -> bool:
    """Tell an iterable of batches from a map-style dataset. An IterableDataset has a __getitem__, which raises."""
    if hasattr(source, "iter_batches") or isinstance(source, IterableDataset):
        return True
    if isinstance(source, list) and source and isinstance(source[0], Mapping):  # of batches, or of rows
        return np.shape(source[0].get("reward", 0))[:1] > (1,) and np.ndim(source[0].get("done", [])) > 0
    return isinstance(source, Iterable) and not hasattr(source, "__getitem__")


@dataclass(eq=False)
class BatchIterable:
    """Reads a user's iterable as checked tables, each within the timeout.

    With a `module`, the batches hold several modules' columns, named `module/column`, and this gives that module's.
    """

    source: Any
    batch_size: int
    timeout: float | None = None
    ray_options: Mapping[str, Any] | None = None
    module: str = ""
    shared: SharedPasses | None = None

    def __post_init__(self) -> None:
        source = self.source
        if isinstance(source, str | bytes | Mapping) or not (isinstance(source, Iterable) or yields_batches(source)):
            raise DataError(f"A {type(source).__name__} is no source of batches. For files, pass a FileStream.")
        self.is_ray = hasattr(source, "iter_batches")
        self._ray_options = {"batch_size": self.batch_size, **(self.ray_options or {}), "batch_format": "numpy"}

    def one_pass(self) -> Iterator[Table]:
        batches = self._batches() if self.shared is None else self.shared.one_pass(self.module, self._batches)
        empty = True
        for batch in batches:
            own = self._own_columns(batch) if self.module else batch
            table = None if own is None else table_of(own)
            if table is not None and rows_in(table):
                empty = False
                yield table
        if empty and self.module:
            raise DataError(f"No batch has its columns, which are named like {self.module}/obs.")
        if empty and isinstance(self.source, Iterator):
            raise DataError("The iterator has no more batches. Pass something that can be iterated again.")
        if empty:
            raise DataError(f"The {type(self.source).__name__} gives no batches.")

    def _batches(self) -> Iterator[Any]:
        with closing(Deadline(self.timeout, f"The {type(self.source).__name__} gave no batch")) as deadline:
            batches = deadline(self._open)
            while (batch := deadline(next, batches, _END)) is not _END:
                yield batch

    def _open(self) -> Iterator[Any]:
        try:
            return iter(self.source.iter_batches(**self._ray_options) if self.is_ray else self.source)
        except TypeError as error:
            if "unexpected keyword" not in str(error):
                raise
            raise SettingError(f"offline.iter_batches_kwargs: {error}.") from None

    def _own_columns(self, batch: Any) -> Any:
        batch = batch.json() if hasattr(batch, "json") else batch  # a treetensor
        prefix = f"{self.module}/"
        if not isinstance(batch, Mapping):
            raise DataError(f"A batch for several modules maps names such as {prefix}obs to columns.")
        own = {key.removeprefix(prefix): values for key, values in batch.items() if str(key).startswith(prefix)}
        return own or batch.get(self.module)


class SharedPasses:
    """Lets several modules take the batches of one source, which is read once. A batch is kept until all have it.

    `itertools.tee` would keep batches in blocks of 57, and is not safe across threads.
    """

    def __init__(self, modules: Collection[str]) -> None:
        self._passes: dict[str, deque[Iterator[Any]]] = {module: deque() for module in modules}
        self._lock = threading.Lock()  # Ray's sources are read in a thread for each module

    def one_pass(self, module: str, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        with self._lock:
            if not self._passes[module]:
                source = start()
                queues = [deque[Any]() for _ in self._passes]
                for passes, own in zip(self._passes.values(), queues, strict=True):
                    passes.append(self._copy(source, own, queues))
            return self._passes[module].popleft()

    def _copy(self, source: Iterator[Any], own: deque[Any], queues: list[deque[Any]]) -> Iterator[Any]:
        while True:
            with self._lock:
                if not own:
                    batch = next(source, _END)
                    for queue in queues:
                        queue.append(batch)
            if (batch := own.popleft()) is _END:
                return
            yield batch

    def clear(self) -> None:
        for passes in self._passes.values():
            passes.clear()
