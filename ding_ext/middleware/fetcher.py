"""Serves batches from a dataset in memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from ding.framework import task
from ding.framework.task import Role

from ding_ext.data.dataset import OfflineDataset
from ding_ext.data.order import RowOrder
from ding_ext.data.prefetch import Prefetch
from ding_ext.data.scaling import Scaler
from ding_ext.data.sources import ColumnSource, RowSource, Source, cut_chunk
from ding_ext.data.upload import finish_upload, start_uploads
from ding_ext.distributed.feeding import RemoteChunks, release_fetchers, serve_chunks
from ding_ext.middleware.part import Part
from ding_ext.policy.access import device_for
from ding_ext.policy.batches import Arrangement, treetensors
from ding_ext.settings import batch_size_of, lookup, seed_of, settings_of


class OfflineMemoryDataFetcher(Part):
    """Draws batches from an `OfflineDataset` or any map-style dataset, each row once an epoch.

    Writes `ctx.train_data`: a treetensor, or a list of tensors for tuple rows and for Decision Transformer.
    Writes `ctx.train_epoch`, the epoch of the step's first row, and `ctx.trained_env_step`, the rows drawn so far
    by all learners.
    """

    _role, _stage, _has_tail = Role.FETCHER, 0, False

    def __init__(self, cfg: Mapping[str, Any], dataset: Any) -> None:
        settings = settings_of(cfg)
        self._batch_size, self._arrange = batch_size_of(cfg), Arrangement(cfg)
        self._source: Source
        if isinstance(dataset, OfflineDataset):
            kept = dataset.best_episodes(settings.keep_best) if settings.keep_best < 1 else dataset
            viewed = kept._viewed(self._arrange.wanted)
            self._source = ColumnSource(viewed, Scaler.fit(viewed, settings), self._batch_size)
        else:
            self._source = RowSource(dataset)
        self._scalers = {"": self._source.scaler}
        self._order = RowOrder(self._source.size, seed_of(cfg))
        self._position = 0
        self._batches: Iterator[Any] | None = None
        self._background: Prefetch[Any] | None = None
        self._remote: RemoteChunks | None = None
        super().__init__(cfg)

    def _facts(self) -> dict[str, str]:
        data = {f"the training data's {name}": value for name, value in self._source.fingerprint().items()}
        return {**data, **super()._facts()}

    def _start(self, ctx: Any) -> None:
        job = self._pipeline.job
        self._learners = self._pipeline.learners.count if job is None else len(job.roster.learners)
        self._serves = job is not None and not job.is_learner

    def _step(self, ctx: Any) -> None:
        if self._batches is None:
            if self._serves:
                return self._serve()
            self._batches = self._open()
        try:
            ctx.train_data = next(self._batches)
        except BaseException:
            self._close()  # a caller that goes on gets a fresh start from the same position
            raise
        ctx.train_epoch = self._position // self._source.size
        ctx.trained_env_step = self._position = self._position + self._batch_size * self._learners
        ctx.keep("train_epoch")

    def _gather(self, position: int, rank: int) -> Any:
        rows = self._order.share(position, self._source.steps, self._batch_size, rank, self._learners)
        return self._source.gather(rows)

    def _serve(self) -> None:
        assert self._pipeline.job is not None
        serve_chunks(self._pipeline.job, self._gather)
        task.finish = True
        self._pipeline.finish()

    def _open(self) -> Iterator[Any]:
        source, job, rank = self._source, self._pipeline.job, self._pipeline.learners.rank
        device = device_for(bool(lookup(self._cfg, "policy.cuda")), rank if job is None else job.local_rank)
        remote = job is not None and bool(job.roster.fetchers)
        uploads = device.type == "cuda" and (remote or not source.settle(device))
        stride = source.steps * self._batch_size * self._learners

        def staged(chunks: Iterator[Any]) -> Iterator[Any]:
            return start_uploads(chunks, device) if uploads else chunks

        chunks: Iterator[Any] = (self._gather(position, rank) for position in itertools.count(self._position, stride))
        if job is not None and remote:
            chunks = self._remote = RemoteChunks(job, self._position, stride, self._settings.prefetch, staged)
        elif uploads or source.slow:
            chunks = self._background = Prefetch(staged(chunks), self._settings.prefetch, self._settings.timeout)
        return itertools.chain.from_iterable(self._cut(chunk, device if uploads else None) for chunk in chunks)

    def _cut(self, chunk: Any, uploaded_to: torch.device | None) -> Any:
        chunk = self._source.convert(chunk if uploaded_to is None else finish_upload(chunk, uploaded_to))
        chunk = self._arrange(chunk) if isinstance(chunk, dict) else chunk
        batches = cut_chunk(chunk, self._source.steps)
        if not isinstance(chunk, dict):
            return batches
        return treetensors(batches, nested=any(isinstance(values, dict) for values in chunk.values()))

    def _state(self) -> dict[str, Any]:
        return {"position": self._position}

    def _restore(self, state: dict[str, Any]) -> None:
        self._position = state["position"]

    def _finish(self) -> None:
        job = self._pipeline.job
        if job is not None and job.is_learner and job.roster.fetchers:
            release_fetchers(job, self._remote)

    def _close(self) -> None:
        if self._background is not None:
            self._background.close()
        self._batches = self._background = self._remote = None
