"""TrainingData in memory, of which each learner holds only its own shard."""

import zlib
from functools import cached_property
from typing import Any

import numpy as np

from ding_ext.data.order import derived_seed
from ding_ext.data.sources.base import Request, TableSource
from ding_ext.data.sources.training_data import Minibatches, ShuffledTable, TrainingData
from ding_ext.data.table import Table, rows_in
from ding_ext.errors import DataError
from ding_ext.tree import leaves


class ShardSource(TableSource):
    """TrainingData goes round endlessly. Its minibatches bring their own size and seed, and end the job."""

    def __init__(self, request: Request, data: TrainingData | Minibatches) -> None:
        super().__init__(request)
        self._plan = data if isinstance(data, Minibatches) else None
        self._data = data.data if isinstance(data, Minibatches) else data
        if self._data.iterators is not None:
            raise DataError("TrainingData of iterators is not in memory. Pass it to OfflineStreamFetcher.")
        self._position = 0
        self._batches_given = 0

    @cached_property
    def _shard(self) -> ShuffledTable:
        rank = self.learner.rank
        seed = self.request.seed if self._plan is None else self._plan.seed
        table = self._data.shard_table(rank, self.learner.count, self.request.wanted)
        return ShuffledTable(table, derived_seed(seed, rank) if rank else seed)

    @cached_property
    def _batches_in_all(self) -> float:
        most_rows = max(self.learner.peers.from_all(rows_in(self._shard.table)))
        return np.inf if self._plan is None else self._plan.count_for(most_rows)

    @cached_property
    def _checksum(self) -> int:
        checksum = 0
        for values in leaves(self._shard.table).values():
            checksum = zlib.crc32(np.ascontiguousarray(values).data, checksum)
        return checksum

    def sample(self) -> Table:
        return self._shard.table

    def check_resize(self, rows: int) -> None:
        if self._plan is not None:
            raise DataError("Minibatches have a size of their own, and cannot share a batch. Pass their TrainingData.")

    def _next_table(self) -> Table:
        self.epoch = self._position // self._shard.epoch_length
        size = self.batch_size if self._plan is None else self._plan.size
        table, self._position = self._shard.minibatch(self._position, size)
        self._batches_given += 1
        self.ended = self._batches_given >= self._batches_in_all
        return table

    def fingerprint(self) -> dict[str, str]:
        return {"kind": self._data.kind}

    def state(self) -> dict[str, Any]:
        own = {"position": self._position, "given": self._batches_given, "checksum": self._checksum}
        return {**super().state(), **own}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if state["checksum"] != self._checksum:
            raise DataError("Cannot resume with a change in the training data: this learner's shard has other rows.")
        self._position = state["position"]
        self._batches_given = state["given"]
        self.ended = self._batches_given >= self._batches_in_all
