"""Data that makes its own batches: a list of them, an IterableDataset, a DataLoader or Ray Data."""

import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from ding_ext.data.order import derived_seed
from ding_ext.data.sources.base import Learner, Request, TableSource
from ding_ext.data.sources.di_engine import statistics_of
from ding_ext.data.sources.iterables import BatchIterable, SharedPasses
from ding_ext.data.sources.prefetch import Prefetch
from ding_ext.data.sources.scaling import SAMPLE_ROWS
from ding_ext.data.sources.training_data import TrainingData
from ding_ext.data.table import Table, joined, rows_in
from ding_ext.errors import DataError
from ding_ext.tree import map_tree, slice_rows


class _Batch(NamedTuple):
    epoch: int
    number: int
    table: Table


class IteratorSource(TableSource):
    """Learners take the batches of one iterable in turn. Given one iterable for each, each takes all of its own."""

    def __init__(self, request: Request, data: Any, module: str = "", shared: SharedPasses | None = None) -> None:
        """With a `module`, the batches hold the columns of all the modules in `shared`."""
        super().__init__(request)
        if isinstance(data, TrainingData) and data.iterators is None:
            raise DataError("This TrainingData is in memory. Pass it to OfflineMemoryDataFetcher.")
        self.data = data
        self._module = module
        self._shared = shared
        first = (data.iterators or [[]])[0] if isinstance(data, TrainingData) else data
        self.is_ray = BatchIterable(first, 1).is_ray
        self.scaling.statistics = statistics_of(first)
        self._batches: Iterator[_Batch] | None = None
        #: Batches that have been read and are not used up.
        self._pending: deque[_Batch] = deque()
        #: The epoch and the number of the last batch that was used up.
        self._last: tuple[int, int] | None = None
        #: Whether batches are cut to `batch_size`, as in a mix; and the rows then used of the first pending one.
        self._rebatches = False
        self._used = 0

    def start(self, learner: Learner) -> None:
        super().start(learner)
        self._takes_turns = not isinstance(self.data, TrainingData)
        data = self.data if self._takes_turns else self.data.shard(learner.count)[learner.rank].iterators[0]
        settings = self.request.settings
        options = settings.iter_batches_kwargs
        if options.get("local_shuffle_buffer_size"):  # learners that take turns must shuffle alike
            options = {"local_shuffle_seed": self.request.seed, **options}
        self._iterable = BatchIterable(data, self.batch_size, settings.timeout, options, self._module, self._shared)

    def _all_batches(self, first_epoch: int) -> Iterator[_Batch]:
        """A DataLoader draws from torch's global generator, so that is seeded for each batch.

        Its draws then neither disturb the policy's, nor differ between learners that take turns, or on resuming.
        """
        shard = 0 if self._takes_turns else self.learner.rank
        for epoch in itertools.count(first_epoch):
            tables = self._iterable.one_pass()
            for number in itertools.count():
                seed = derived_seed(self.request.seed, epoch, number, shard)
                with nullcontext() if self._iterable.is_ray else self.learner.seeded(seed):
                    table = next(tables, None)
                if table is None:
                    break
                yield _Batch(epoch, number, table)

    def _own_batches(self) -> Iterator[_Batch]:
        """An iterable cannot seek, so the epoch is read again up to the last batch that was used."""
        first, stride = (self.learner.rank, self.learner.count) if self._takes_turns else (0, 1)
        last = self._last or (0, 0)
        batches = itertools.dropwhile(lambda batch: batch[:2] < tuple(last), self._all_batches(last[0]))
        for epoch, number, table in itertools.islice(batches, stride if self._last else first, None, stride):
            # A copy, as scaling works in place and the iterable may give the same arrays again.
            yield _Batch(epoch, number, self.request.wanted.of_table(map_tree(np.array, table)))

    def _read_ahead(self) -> None:
        if self._batches is None:
            self._batches = self._own_batches()
            if self._iterable.is_ray:  # any other would race with the policy for the global generators
                self._batches = Prefetch(self._batches, self.request.settings.prefetch, self.request.settings.timeout)
        self._pending.append(next(self._batches))

    def _peek(self) -> _Batch:
        if not self._pending:
            self._read_ahead()
        return self._pending[0]

    def _pop(self) -> Table:
        epoch, number, table = self._pending.popleft()
        self._last = (epoch, number)
        self._used = 0
        return table

    def sample(self) -> Table:
        """The first rows, and no more than the first epoch."""
        epoch = self._peek().epoch
        while not self._pending[-1].epoch and sum(rows_in(batch.table) for batch in self._pending) < SAMPLE_ROWS:
            self._read_ahead()
        return joined([batch.table for batch in self._pending if batch.epoch == epoch])

    def resize(self, rows: int, batches_per_chunk: int = 1) -> None:
        super().resize(rows)
        self._rebatches = True

    def _next_table(self) -> Table:
        self.epoch = self._peek().epoch
        if not self._rebatches:
            return self._pop()
        parts = []
        lacking = self.batch_size
        while lacking:
            table = self._peek().table
            parts.append(slice_rows(table, slice(self._used, self._used + lacking)))
            self._used += rows_in(parts[-1])
            lacking -= rows_in(parts[-1])
            if self._used >= rows_in(table):
                self._pop()
        return joined(parts)

    def fingerprint(self) -> dict[str, str]:
        return {"kind": "iterated"}

    def state(self) -> dict[str, Any]:
        return {**super().state(), "last": self._last, "used": self._used}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._last = state["last"]
        self._used = state["used"]

    def close(self) -> None:
        if isinstance(self._batches, Prefetch):
            self._batches.close()
        self._batches = None
        self._pending.clear()
        if self._shared is not None:
            self._shared.clear()
