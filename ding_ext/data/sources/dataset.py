"""Datasets that every learner holds whole. All learners take their rows from one shared order, or from a sampler."""

import itertools
import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.episodes.log import rows_of
from ding_ext.data.order import RowOrder
from ding_ext.data.sources.base import Request, Shape, Source
from ding_ext.data.sources.prefetch import Prefetch
from ding_ext.data.sources.sampling import Sampling, weighted
from ding_ext.data.sources.scaling import SAMPLE_BYTES
from ding_ext.data.table import Table, bytes_in
from ding_ext.errors import SettingError
from ding_ext.protocols import Sampler
from ding_ext.tree import leaves, map_tree
from ding_ext.upload import finish_upload, send, send_all, start_uploads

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
    #: The GPU that `_move_to` has put the data on.
    _device: torch.device | None = None

    def __init__(self, request: Request, size: int) -> None:
        super().__init__(request)
        self.size = size
        #: Of each episode, as the log has them: unscaled, and positive for a cost.
        self.returns = np.zeros(0)
        self.episode_weights = np.zeros(0)
        self.order = RowOrder(size, request.seed)
        #: Chooses the indices in place of `order`.
        self.sampling: Sampling | None = None
        #: Each row's index in the dataset that the user gave, where only a part of that is used.
        self._given_rows: np.ndarray | None = None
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

    def use_sampler(self, sampler: Sampler) -> Sampling:
        """Batches are then read one by one, and none ahead, as each may depend on the update before it."""
        if self._given_rows is not None:
            raise SettingError(
                "A sampler draws from all of the dataset. In place of offline.keep_best, "
                "pass the fetcher dataset.best_episodes(fraction)."
            )
        self.sampling = Sampling(sampler, self.size, self.request.seed)
        self.batches_per_chunk = 1
        return self.sampling

    def read(self) -> Any:
        if self._chunks is None:
            self._chunks = self._open() if self.sampling is None else self._open_sampled(self.sampling)
        return next(self._chunks)

    def advance(self) -> None:
        self.epoch = self.drawn // self.size
        self.drawn += self.batch_size * self.learner.count

    def serve(self, position: int, rank: int, shape: Shape) -> Any:
        batches, batch_size = shape
        return self._indexed(self.order.share(position, batches, batch_size, rank, self.learner.count))

    def _indexed(self, indices: np.ndarray) -> Any:
        """The rows, with their `index`, unless the data has a column of that name or no names."""
        rows = self._gather(indices)
        if isinstance(rows, dict) and "index" not in rows:
            index = torch.from_numpy(indices if self._given_rows is None else self._given_rows.take(indices))
            rows["index"] = index if self._device is None else send(index, self._device)
        return rows

    def _open_sampled(self, sampling: Sampling) -> Iterator[Any]:
        learner = self.learner
        if learner.fetchers is not None:
            raise SettingError("Dedicated fetchers read ahead, which a sampler cannot. Use offline_job(fetchers=0).")
        if learner.device.type == "cuda":
            self._move_to(learner.device)
        draws = (sampling.draw(self.batch_size, learner.rank, learner.count) for _ in itertools.count())
        chunks = self._prepared(weighted(self._indexed(indices), weights) for indices, weights in draws)
        return (send_all(chunk, learner.device) for chunk in chunks)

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
        sampled = {} if self.sampling is None else {"random": self.sampling.random.bit_generator.state}
        return {"position": self.drawn, **sampled}

    def restore(self, state: dict[str, Any]) -> None:
        if ("random" in state) != (self.sampling is not None):
            change = "had a sampler, and has none now" if self.sampling is None else "had no sampler, and has one now"
            raise SettingError(f"Cannot resume: the fetcher {change}. Start anew, with offline.init_from.")
        if self.sampling is not None:
            self.sampling.random.bit_generator.state = state["random"]
        self.drawn = state["position"]

    def close(self) -> None:
        if self._prefetch is not None:
            self._prefetch.close()
        self._chunks = self._prefetch = None


class DatasetSource(IndexedSource):
    """An OfflineDataset. A chunk of many batches costs one gather for each column."""

    dataset: OfflineDataset

    def __init__(self, request: Request, dataset: OfflineDataset) -> None:
        given = dataset
        if request.settings.keep_best < 1:
            dataset = dataset.best_episodes(request.settings.keep_best)
        #: Before the config's views.
        self.logged = dataset
        self.dataset = self._on_device = dataset.viewed(request.wanted)
        super().__init__(request, len(self.dataset))
        if dataset is not given:
            lengths = given.episode_lengths
            kept = np.isin(given.episode_numbers, dataset.episode_numbers)
            self._given_rows = rows_of((lengths.cumsum() - lengths)[kept], lengths[kept]).astype(np.int64)
        self.returns = -dataset.episode_returns if dataset.log.spec.objective.cost else dataset.episode_returns
        self.episode_weights = dataset.episode_weights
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
        self._device = device
        return True

    def sample(self) -> Table:
        every = self.size * self._row_bytes // SAMPLE_BYTES + 1
        return map_tree(np.asarray, self.dataset[::every])

    def fingerprint(self) -> dict[str, str]:
        return self.dataset.fingerprint()


def summary(sources: Sequence[IndexedSource]) -> dict[str, Any]:
    """Its `returns` are the means of equally weighted slices of the sorted ones, so their mean is the log's."""
    returns = np.concatenate([source.returns for source in sources])
    weights = np.concatenate([source.episode_weights for source in sources])[returns.argsort()]
    returns = np.sort(returns)
    if weights.any() and (len(returns) > _MOST_RETURNS or np.ptp(weights)):
        edges = np.linspace(0, weights.sum(), _MOST_RETURNS + 1)
        sums = np.interp(edges, np.append(0, weights.cumsum()), np.append(0, (weights * returns).cumsum()))
        returns = np.diff(sums) / np.diff(edges)
    return {"transitions": sum(source.size for source in sources), "returns": returns.round(6).tolist()}
