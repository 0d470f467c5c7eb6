"""A source that makes its own batches."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from ding_ext.data.order import derived_seed
from ding_ext.data.sampling.iterated import Iterated, SharedPasses
from ding_ext.data.sampling.prefetch import Prefetch
from ding_ext.data.sampling.training_data import TrainingData
from ding_ext.data.table import Table, joined, rows_in
from ding_ext.errors import DataError
from ding_ext.feeds.base import RankInfo, TableFeed
from ding_ext.protocols import Config
from ding_ext.training.randomness import seeded
from ding_ext.tree import map_tree, slice_rows

#: Scaling is fitted on this many rows, or on the first epoch if that is shorter.
_SAMPLE_ROWS = 10_000


class IteratorFeed(TableFeed):
    """With an iterator for each learner, each takes all of its own. Of a single one, they take batches in turn."""

    def __init__(self, cfg: Config, source: Any, module: str = "", shared: SharedPasses | None = None) -> None:
        """With a `module`, the source has the columns of all that share it."""
        super().__init__(cfg)
        if isinstance(source, TrainingData) and source.iterators is None:
            raise DataError("This TrainingData is in memory. Pass it to OfflineMemoryDataFetcher.")
        self.source, self._module, self._shared = source, module, shared
        first = (source.iterators or [[]])[0] if isinstance(source, TrainingData) else source
        self.is_ray = Iterated(first, 1).is_ray
        self._batches: Iterator[tuple[int, int, Table]] | None = None
        self._looked_at: deque[tuple[int, int, Table]] = deque()
        #: The epoch and the index there of the last batch given.
        self._last: tuple[int, int] | None = None
        #: Among other sources its batches are cut anew, and this many rows of the next have been given.
        self._recut, self._used = False, 0

    def start(self, info: RankInfo) -> None:
        super().start(info)
        source, self._first, self._stride = self.source, info.learners.rank, info.shares
        if isinstance(source, TrainingData):
            source, self._first, self._stride = (source.shard(info.shares)[info.learners.rank].iterators or [])[0], 0, 1
        options = self._settings.iter_batches_kwargs
        if options.get("local_shuffle_buffer_size") and "local_shuffle_seed" not in options:
            options = {**options, "local_shuffle_seed": self._seed}  # learners that share a source must agree
        self._iterated = Iterated(source, self._batch_size, self._settings.timeout, options, self._module, self._shared)

    def _draw(self) -> tuple[int, int, Table]:
        if self._batches is None:
            epoch, index = self._last or (0, 0)
            every = self._iterated.endless(epoch, index, self._around)
            own = itertools.islice(every, self._stride if self._last else self._first, None, self._stride)
            # A copy, as scaling works in place and the source may give the same arrays again.
            wanted = self._build.wanted
            self._batches = ((epoch, index, wanted.of_table(map_tree(np.array, each))) for epoch, index, each in own)
            if self._iterated.is_ray:
                self._batches = Prefetch(self._batches, self._settings.prefetch, self._settings.timeout)
        return next(self._batches)

    def _around(self, epoch: int, index: int) -> AbstractContextManager[Any]:
        """A DataLoader draws from torch's global generator. That must neither race with the policy's noise, nor
        differ between the learners that share it or on resuming. So only Ray's are read in the background.
        """
        if self._iterated.is_ray:
            return nullcontext()
        return seeded(
            derived_seed(self._seed, epoch, index, self._rank_info.learners.rank - self._first), torch.device("cpu")
        )

    def sample(self) -> Table:
        seen = self._looked_at
        while not seen or (sum(rows_in(table) for *_, table in seen) < _SAMPLE_ROWS and not seen[-1][0]):
            seen.append(self._draw())
        return joined([table for epoch, _, table in seen if epoch == seen[0][0]])

    def resize(self, rows: int, batches: int = 1) -> None:
        super().resize(rows)
        self._recut = True

    def _cut_anew(self) -> Table:
        parts, lacking = list[Table](), self._batch_size
        while lacking:
            self._looked_at.extend([] if self._looked_at else [self._draw()])
            epoch, index, table = self._looked_at[0]
            self.epoch = self.epoch if parts else epoch
            parts.append(slice_rows(table, slice(self._used, self._used + lacking)))
            self._used, lacking = self._used + rows_in(parts[-1]), lacking - rows_in(parts[-1])
            if self._used >= rows_in(table):
                self._last, self._used = (epoch, index), 0
                self._looked_at.popleft()
        return joined(parts)

    def _table(self) -> Table:
        if self._recut:
            return self._cut_anew()
        self.epoch, index, table = self._looked_at.popleft() if self._looked_at else self._draw()
        self._last = self.epoch, index
        return table

    def fingerprint(self) -> dict[str, str]:
        return {"kind": "iterated"}

    def state(self) -> dict[str, Any]:
        return {**super().state(), "last": self._last, "used": self._used}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._last, self._used = state["last"], state.get("used", 0)

    def close(self) -> None:
        if isinstance(self._batches, Prefetch):
            self._batches.close()
        self._batches = None
        self._looked_at.clear()
        if self._shared is not None:
            self._shared.clear()
