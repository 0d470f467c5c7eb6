"""TrainingData, of which each learner holds only its own shard."""

from __future__ import annotations

import zlib
from functools import cached_property
from typing import Any

import numpy as np

from ding_ext.data.dataset.views import ViewSpec
from ding_ext.data.order import derived_seed
from ding_ext.data.sampling.training_data import Cycle, Minibatches, TrainingData
from ding_ext.data.table import Table, rows_in
from ding_ext.errors import DataError
from ding_ext.feeds.base import TableFeed
from ding_ext.protocols import Config
from ding_ext.tree import leaves, map_tree


class ShardFeed(TableFeed):
    def __init__(self, cfg: Config, data: TrainingData | Minibatches) -> None:
        super().__init__(cfg)
        self._plan = data if isinstance(data, Minibatches) else None
        self._data = data._data if isinstance(data, Minibatches) else data
        if self._data.iterators is not None:
            raise DataError("TrainingData of iterators is not in memory. Pass it to OfflineStreamFetcher.")
        self._position = self._given = 0

    @cached_property
    def _cycle(self) -> Cycle:
        wanted, rank = self._build.wanted, self._rank_info.learners.rank
        data, view = self._data, wanted.view
        if data.episodes and view.looks_ahead:  # past where a cut would be
            data, wanted = TrainingData(batch=data._rows(wanted)), ViewSpec()
        shard = data.shard(self._rank_info.shares, lookback=view.frames - 1)[rank]
        table, self._data._faults = shard._rows(wanted), shard._faults
        size, seed = (self._batch_size, self._seed) if self._plan is None else (self._plan._size, self._plan._seed)
        return Cycle(table, size, derived_seed(seed, rank) if rank else seed)

    @cached_property
    def _total(self) -> int | None:
        most_rows = max(self._rank_info.learners.from_all(rows_in(self._cycle.table)))
        return None if self._plan is None else self._plan._count(most_rows)

    def sample(self) -> Table:
        return self._cycle.table

    def check_size(self, rows: int) -> None:
        if self._plan is not None:
            raise DataError("Minibatches have a size of their own, and cannot share a batch. Pass their TrainingData.")

    def resize(self, rows: int, batches: int = 1) -> None:
        self.check_size(rows)
        super().resize(rows)
        if "_cycle" in vars(self):
            self._cycle._size = rows

    def _table(self) -> Table:
        self.epoch = self._cycle.epoch(self._position)
        table, self._position = self._cycle.at(self._position)
        self._given += 1
        self.ended = self._total is not None and self._given >= self._total
        return map_tree(np.copy, table) if self._plan is not None and self._plan._size is None else table

    def fingerprint(self) -> dict[str, str]:
        return {"kind": self._data._kind}

    @cached_property
    def _checksum(self) -> int:
        checksum = 0
        for values in leaves(self._cycle.table).values():
            checksum = zlib.crc32(np.ascontiguousarray(values).data, checksum)
        return checksum

    def state(self) -> dict[str, Any]:
        return {**super().state(), "position": self._position, "given": self._given, "checksum": self._checksum}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if state["checksum"] != self._checksum:
            raise DataError("Cannot resume with a change in the training data: this learner's shard has other rows.")
        self._position, self._given = state["position"], state["given"]
        self.ended = self._total is not None and self._given >= self._total
