"""Datasets that every learner holds whole. All learners take their rows from one shared order."""

import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.order import RowOrder
from ding_ext.data.sources.base import Request, Shape, Source
from ding_ext.data.sources.prefetch import Prefetch
from ding_ext.data.sources.scaling import SAMPLE_BYTES
from ding_ext.data.table import Table, bytes_in
from ding_ext.tree import leaves, map_tree
from ding_ext.upload import finish_upload, start_uploads

#: Large enough to spread Python's cost over many batches, and small beside any dataset.
_CHUNK_BYTES = 2 << 20
_MOST_BATCHES_PER_CHUNK = 64
#: The share of a GPU's free memory that a dataset may take; the model and its activations need the rest.
_GPU_SHARE = 0.5
#: A run's folder keeps this many quantiles of the episodes' returns, for its report.
_MOST_RETURNS = 1000


class IndexedSource(Source):
    """Rows that can be read by their index. `order` chooses the indices, and the position in it is `drawn`."""

    #: Whether reading is slow or blocks, and so belongs in a background thread.
    _is_slow = True

    def __init__(self, request: Request, size: int) -> None:
        super().__init__(request)
        self.size = size
        #: Of each episode, as the log has them: unscaled, and positive for a cost.
        self.returns = np.zeros(0)
        self.order = RowOrder(size, request.seed)
        self._chunks: Iterator[Any] | None = None
        self._prefetch: Prefetch[Any] | None = None

    @abstractmethod
    def _gather(self, indices: np.ndarray) -> Any: ...

    def _prepared(self, chunks: Iterator[Any]) -> Iterator[Any]:
        """The learner's own work on gathered chunks, before they go to its device."""
        return chunks

    def _move_to(self, device: torch.device) -> bool:
        """Keep the data on that GPU if there is room, and say whether there was."""
        return False

    def read(self) -> Any:
        if self._chunks is None:
            self._chunks = self._open()
        return next(self._chunks)

    def advance(self) -> None:
        self.epoch = self.drawn // self.size
        self.drawn += self.batch_size * self.learner.count

    def serve(self, position: int, rank: int, shape: Shape) -> Any:
        batches, batch_size = shape
        return self._gather(self.order.share(position, batches, batch_size, rank, self.learner.count))

    def _open(self) -> Iterator[Any]:
        learner, settings = self.learner, self.request.settings
        uploads = learner.device.type == "cuda" and (learner.fetchers is not None or not self._move_to(learner.device))
        shape = (self.batches_per_chunk, self.batch_size)
        positions = range(self.drawn, sys.maxsize, self.batches_per_chunk * self.batch_size * learner.count)

        def stage(chunks: Iterator[Any]) -> Iterator[Any]:
            chunks = self._prepared(chunks)
            return start_uploads(chunks, learner.device) if uploads else chunks

        if learner.fetchers is not None:
            chunks = learner.fetchers.chunks(self, positions, shape, settings.prefetch, stage)
        else:
            chunks = stage(self.serve(position, learner.rank, shape) for position in positions)
            if uploads or self._is_slow:
                chunks = self._prefetch = Prefetch(chunks, settings.prefetch, settings.timeout)
        return (finish_upload(chunk, learner.device) for chunk in chunks) if uploads else chunks

    def resize(self, rows: int, batches_per_chunk: int = 1) -> None:
        super().resize(rows, batches_per_chunk)
        self.close()

    def describe(self) -> dict[str, Any]:
        return summary([self])

    def state(self) -> dict[str, Any]:
        return {"position": self.drawn}

    def restore(self, state: dict[str, Any]) -> None:
        self.drawn = state["position"]

    def close(self) -> None:
        if self._prefetch is not None:
            self._prefetch.close()
        self._chunks = self._prefetch = None


class DatasetSource(IndexedSource):
    """An OfflineDataset. A chunk of many batches costs one gather for each column."""

    dataset: OfflineDataset

    def __init__(self, request: Request, dataset: OfflineDataset) -> None:
        if request.settings.keep_best < 1:
            dataset = dataset.best_episodes(request.settings.keep_best)
        self.dataset = self._on_device = dataset.viewed(request.wanted)
        super().__init__(request, len(self.dataset))
        self.returns = -dataset.episode_returns if dataset.log.spec.objective.cost else dataset.episode_returns
        self._is_slow = any(column.on_disk for column in leaves(self.dataset.log.columns["obs"]).values())
        self._row_bytes = bytes_in(self.dataset[[0]])
        chunk_bytes = min(_CHUNK_BYTES, max(self.size * self._row_bytes // 16, _CHUNK_BYTES // 4))
        batches = chunk_bytes // (self._row_bytes * self.batch_size)
        self.batches_per_chunk = min(max(batches, 1), _MOST_BATCHES_PER_CHUNK)

    def _gather(self, indices: np.ndarray) -> Any:
        return self._on_device.gather(indices)

    def _move_to(self, device: torch.device) -> bool:
        if self.dataset.log.nbytes > _GPU_SHARE * torch.cuda.mem_get_info(device)[0]:
            return False
        self._on_device = replace(self.dataset, log=self.dataset.log.to(device))
        return True

    def sample(self) -> Table:
        every = self.size * self._row_bytes // SAMPLE_BYTES + 1
        return map_tree(np.asarray, self.dataset[::every])

    def fingerprint(self) -> dict[str, str]:
        return self.dataset.fingerprint()


def summary(sources: Sequence[IndexedSource]) -> dict[str, Any]:
    returns = np.sort(np.concatenate([source.returns for source in sources]))
    quantiles = np.linspace(0, len(returns) - 1, min(len(returns), _MOST_RETURNS)).round().astype(int)
    return {"transitions": sum(source.size for source in sources), "returns": returns[quantiles].round(6).tolist()}
