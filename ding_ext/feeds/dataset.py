"""A dataset that every learner holds whole. All draw from one order."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ding_ext.algorithms.batches import treetensors
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import Scaler
from ding_ext.data.order import RowOrder
from ding_ext.data.sampling.prefetch import Prefetch
from ding_ext.data.sampling.sources import ColumnSource, RowSource, Source, cut_chunk
from ding_ext.data.upload import finish_upload, start_uploads
from ding_ext.distributed.feeding import RemoteChunks
from ding_ext.errors import warn
from ding_ext.feeds.base import Feed, RankInfo
from ding_ext.protocols import Config

#: A run's folder keeps this many quantiles of the episodes' returns, for its report.
_MOST_RETURNS = 1000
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
    def __init__(self, cfg: Config, dataset: Any) -> None:
        super().__init__(cfg)
        self._source: Source
        self._returns = np.zeros(0)
        if isinstance(dataset, OfflineDataset):
            kept = dataset.best_episodes(self._settings.keep_best) if self._settings.keep_best < 1 else dataset
            viewed, self._returns = kept._viewed(self._build.wanted), kept.episode_returns
            self._returns = -self._returns if kept._log.schema.cost else self._returns
            self._source, self.scaler = ColumnSource(viewed, self._batch_size), Scaler.fit(viewed, self._settings)
        else:
            self._source = RowSource(dataset)
            self._refuse_keep_best()
            if unused := [name for name, plain in _OF_COLUMNS.items() if getattr(self._settings, name) not in plain]:
                warn(f"A map-style dataset's rows are served as they are, so offline.{unused[0]} has no effect.")
        self._order = RowOrder(self._source.size, self._seed)
        self._batches: Iterator[Any] | None = None
        self._background: Prefetch[Any] | None = None

    def start(self, info: RankInfo) -> None:
        super().start(info)
        self._rows_a_step = self._batch_size * info.shares

    def adopt(self, scaler: Scaler) -> None:
        if isinstance(self._source, ColumnSource):
            super().adopt(scaler)

    def next(self) -> Any:
        if self._batches is None:
            self._batches = self._open()
        batch = next(self._batches)
        self.epoch = self.drawn // self._source.size
        self.drawn += self._rows_a_step
        return batch

    def gather(self, position: int, rank: int) -> Any:
        rows = self._order.share(position, self._source.steps, self._batch_size, rank, self._rank_info.shares)
        return self._source.gather(rows)

    def _open(self) -> Iterator[Any]:
        source, info, device = self._source, self._rank_info, self._device()
        uploads = device.type == "cuda" and (bool(info.fetchers) or not source.settle(device))
        stride, depth = source.steps * self._rows_a_step, self._settings.prefetch

        def staged(chunks: Iterator[Any]) -> Iterator[Any]:
            return start_uploads(chunks, device) if uploads else chunks

        chunks: Iterator[Any] = (self.gather(at, info.learners.rank) for at in itertools.count(self.drawn, stride))
        if info.job is not None and info.fetchers:
            chunks = self.remote = RemoteChunks(info.job, info.channel, self.drawn, stride, depth, staged)
        elif uploads or source.slow:
            chunks = self._background = Prefetch(staged(chunks), depth, self._settings.timeout)
        return itertools.chain.from_iterable(self._cut(chunk, device if uploads else None) for chunk in chunks)

    def _cut(self, chunk: Any, uploaded_to: torch.device | None) -> Any:
        chunk = chunk if uploaded_to is None else finish_upload(chunk, uploaded_to)
        chunk = self._build(chunk, self.scaler if isinstance(self._source, ColumnSource) else None)
        batches = cut_chunk(chunk, self._source.steps)
        if not isinstance(chunk, dict):
            return batches
        return treetensors(batches, nested=any(isinstance(values, dict) for values in chunk.values()))

    def fingerprint(self) -> dict[str, str]:
        return self._source.fingerprint()

    def describe(self) -> dict[str, Any]:
        places = np.linspace(0, len(self._returns) - 1, min(len(self._returns), _MOST_RETURNS)).round().astype(int)
        return {"transitions": self._source.size, "returns": np.sort(self._returns)[places].round(6).tolist()}

    def state(self) -> dict[str, Any]:
        return {"position": self.drawn}

    def restore(self, state: dict[str, Any]) -> None:
        self.drawn = state["position"]

    def close(self) -> None:
        if self._background is not None:
            self._background.close()
        self._batches = self._background = self.remote = None
