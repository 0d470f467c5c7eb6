"""Batches from anything that can be iterated again: a list, a torch IterableDataset or DataLoader, Ray Data."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ding_ext.data.table import Table, rows_in, table_of
from ding_ext.errors import DataError


def is_iterated(source: Any) -> bool:
    """torch's IterableDataset has a __getitem__ that only raises, so its class is asked."""
    from torch.utils.data import IterableDataset

    if hasattr(source, "iter_batches") or isinstance(source, IterableDataset):
        return True
    if isinstance(source, list) and source and isinstance(source[0], Mapping):  # of batches, or of rows
        return np.shape(source[0].get("reward", 0))[:1] > (1,) and np.ndim(source[0].get("done", [])) > 0
    return isinstance(source, Iterable) and not hasattr(source, "__getitem__")


class Iterated:
    """Goes on where it stopped, and starts the source again when it ends."""

    def __init__(self, source: Any, batch_size: int) -> None:
        if isinstance(source, str | bytes | Mapping) or not (isinstance(source, Iterable) or is_iterated(source)):
            raise DataError(f"A {type(source).__name__} is no source of batches. For files, pass a FileStream.")
        self._source, self._batch_size = source, batch_size
        self.is_ray = hasattr(source, "iter_batches")

    def one_pass(self) -> Iterator[Table]:
        source, empty = self._source, True
        if self.is_ray:
            source = source.iter_batches(batch_size=self._batch_size, batch_format="numpy")
        for batch in source:
            if rows_in(table := table_of(batch)):
                empty = False
                yield table
        if empty and isinstance(self._source, Iterator):
            raise DataError("The iterator has no more batches. Pass something that can be iterated again.")
        if empty:
            raise DataError(f"The {type(self._source).__name__} gives no batches.")

    def endless(
        self, epoch: int, skip: int, around: Callable[[int, int], AbstractContextManager[Any]]
    ) -> Iterator[tuple[int, int, Table]]:
        """Each batch after its epoch and its index there. A source cannot seek, so `skip` batches are read again."""
        while True:
            tables = self.one_pass()
            for index in itertools.count():
                with around(epoch, index):
                    table = next(tables, None)
                if table is None:
                    break
                if index >= skip:
                    yield epoch, index, table
            epoch, skip = epoch + 1, 0
