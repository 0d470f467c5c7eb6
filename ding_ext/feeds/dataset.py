"""A dataset that every learner holds whole. All draw from one order."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ding_ext.algorithms.batches import treetensors
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import Processor
from ding_ext.data.dataset.views import Batch
from ding_ext.data.order import RowOrder
from ding_ext.data.sampling.prefetch import Prefetch
from ding_ext.data.sampling.sources import ColumnSource, RowSource, Source, cut_chunk
from ding_ext.data.table import Table
from ding_ext.distributed.feeding import RemoteChunks
from ding_ext.errors import DataError, warn
from ding_ext.feeds.base import Feed
from ding_ext.protocols import Config
from ding_ext.tree import leaves, map_tree
from ding_ext.upload import finish_upload, start_uploads

#: A run's folder keeps this many quantiles of the episodes' returns, for its report.
_MOST_RETURNS = 1000
_SAMPLE_BYTES = 32 << 20
#: Settings that only an OfflineDataset's columns can follow, and their values that ask for nothing.
_OF_COLUMNS: dict[str, tuple[Any, ...]] = {
    "normalize_obs": (False,),
    "scale_actions": (None, False),
    "obs_layout": ("as_logged",),
    "frame_stack": (1,),
    "reward_scale": (1,),
    "reward_shift": (0,),
}


class DatasetFeed(Feed):
    #: With the config's views; None for a map-style one.
    dataset: OfflineDataset | None = None
    _fitted = True

    def __init__(self, cfg: Config, dataset: Any) -> None:
        super().__init__(cfg)
        self._source: Source
        self._returns = np.zeros(0)
        if isinstance(dataset, OfflineDataset):
            kept = dataset.best_episodes(self._settings.keep_best) if self._settings.keep_best < 1 else dataset
            viewed, self._returns = kept.viewed(self._build.wanted), kept.episode_returns
            self._returns = -self._returns if kept.log.schema.cost else self._returns
            self._source, self.dataset = ColumnSource(viewed, self._batch_size), viewed
            self.processor = Processor.fit(viewed, self._settings)
        else:
            self._source = RowSource(dataset)
            self._refuse_keep_best()
            if unused := [name for name, plain in _OF_COLUMNS.items() if getattr(self._settings, name) not in plain]:
                warn(f"A map-style dataset's rows are served as they are, so offline.{unused[0]} has no effect.")
        self._order = RowOrder(self._source.size, self._seed)
        self._batches: Iterator[Any] | None = None
        self._background: Prefetch[Any] | None = None

    def adopt(self, processor: Processor) -> None:
        if isinstance(self._source, ColumnSource):
            super().adopt(processor)

    def next(self) -> Any:
        if self._batches is None:
            chunks = (self._build(each, None if self.dataset is None else self.processor) for each in self._open())
            self._batches = itertools.chain.from_iterable(batches_of(each, self.at_a_time) for each in chunks)
        batch = next(self._batches)
        self.count()
        return batch

    @property
    def at_a_time(self) -> int:
        """The batches in a chunk."""
        return self._source.steps

    def check_size(self, rows: int) -> None:
        if self.dataset is None:
            raise DataError(
                "A map-style dataset's rows are served as they are, and cannot share a batch with another source's. "
                "Make an OfflineDataset of them: OfflineDataset.from_arrays."
            )

    def resize(self, rows: int, batches: int = 1) -> None:
        self.check_size(rows)
        if self.remote is not None:
            self.remote.close()
        self.close()
        self._batch_size, self._source.steps = rows, batches

    def rows(self) -> Batch:
        if self._batches is None:
            self._batches = self._open()
        return next(self._batches)

    def count(self) -> None:
        self.epoch = self.drawn // self._source.size
        self.drawn += self._rows_a_step

    def sample(self) -> Table:
        assert self.dataset is not None
        row_bytes = sum(values.nbytes for values in leaves(self.dataset[[0]]).values())
        return map_tree(np.asarray, self.dataset[:: len(self.dataset) * row_bytes // _SAMPLE_BYTES + 1])

    def gather(self, position: int, rank: int, *shape: int) -> Any:
        steps, batch_size = shape
        return self._source.gather(self._order.share(position, steps, batch_size, rank, self._rank_info.shares))

    def _open(self) -> Iterator[Any]:
        source, info, device = self._source, self._rank_info, self._device()
        uploads = device.type == "cuda" and (bool(info.fetchers) or not source.settle(device))
        self._rows_a_step, shape = self._batch_size * info.shares, (source.steps, self._batch_size)
        stride, depth = source.steps * self._rows_a_step, self._settings.prefetch

        def staged(chunks: Iterator[Any]) -> Iterator[Any]:
            return start_uploads(chunks, device) if uploads else chunks

        positions = itertools.count(self.drawn, stride)
        chunks: Iterator[Any] = (self.gather(at, info.learners.rank, *shape) for at in positions)
        if info.job is not None and info.fetchers:
            chunks = self.remote = RemoteChunks(info.job, info.channel, self.drawn, stride, depth, staged, shape)
        elif uploads or source.slow:
            chunks = self._background = Prefetch(staged(chunks), depth, self._settings.timeout)
        return (finish_upload(chunk, device) for chunk in chunks) if uploads else chunks

    def fingerprint(self) -> dict[str, str]:
        return self._source.fingerprint()

    def describe(self) -> dict[str, Any]:
        return described(self._source.size, self._returns)

    def state(self) -> dict[str, Any]:
        return {"position": self.drawn}

    def restore(self, state: dict[str, Any]) -> None:
        self.drawn = state["position"]

    def close(self) -> None:
        if self._background is not None:
            self._background.close()
        self._batches = self._background = self.remote = None


def batches_of(chunk: Any, steps: int) -> Iterable[Any]:
    batches = cut_chunk(chunk, steps)
    if not isinstance(chunk, dict):
        return batches
    return treetensors(batches, nested=any(isinstance(values, dict) for values in chunk.values()))


def described(transitions: int, returns: np.ndarray) -> dict[str, Any]:
    places = np.linspace(0, len(returns) - 1, min(len(returns), _MOST_RETURNS)).round().astype(int)
    return {"transitions": transitions, "returns": np.sort(returns)[places].round(6).tolist()}
