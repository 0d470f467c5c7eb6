"""A user's dataset with `__len__` and `__getitem__`. Its rows are read afresh at each draw, as they may be random."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ding_ext.data.dataset.scaling import tensors_of
from ding_ext.data.dataset.views import PLAIN, ViewSpec
from ding_ext.data.sources.base import Request, refuse_keep_best
from ding_ext.data.sources.dataset import IndexedSource
from ding_ext.data.sources.di_engine import statistics_of
from ding_ext.data.sources.scaling import SAMPLE_BYTES, SAMPLE_ROWS, knows_rows, scales
from ding_ext.data.table import Table, bytes_in, joined, table_of
from ding_ext.deadline import Deadline
from ding_ext.errors import DataError, warn
from ding_ext.protocols import MapStyleDataset
from ding_ext.tree import map_tree


class MapStyleSource(IndexedSource):
    """Its rows reach the policy untouched, unless the config or the policy's weights ask for scaling."""

    def __init__(self, request: Request, dataset: MapStyleDataset) -> None:
        super().__init__(request, size_of(dataset))
        refuse_keep_best(request.settings)
        self._rows = dataset
        self.scaling.statistics = statistics_of(dataset)

    def fit(self) -> None:
        scaling = self.scaling
        if not scaling.is_fitted and (scaling.requested or scaling.statistics):
            scaling.fit_sample(self.sample(), self.learner.peers, keep_actions=not scaling.requested)
        has_work = scaling.requested or scales(scaling.remaining) or self.request.wanted.spec
        self.is_verbatim = not (knows_rows(scaling.remaining) and has_work)
        if scaling.requested and self.is_verbatim:
            warn(
                f"The policy's weights were trained on unscaled rows, so offline.{scaling.requested[0]} has no effect."
            )

    def sample(self) -> Table:
        """Rows spread evenly over the dataset. They are read a batch at a time, as the timeout is for a batch."""
        deadline = Deadline(self.request.settings.timeout, "The dataset gave no batch")
        with closing(deadline), self.learner.seeded(self.request.seed):
            row_bytes = bytes_in(table_of(deadline(self._gather, np.arange(1))))
            count = min(self.size, SAMPLE_ROWS, SAMPLE_BYTES // row_bytes + 1)
            indices = np.linspace(0, self.size - 1, count).round().astype(int)
            tables = []
            for first in range(0, count, self.batch_size):
                tables.append(table_of(deadline(self._gather, indices[first : first + self.batch_size])))
                self.learner.heartbeat()
        return with_views(joined(tables), self.request.wanted)

    def _gather(self, indices: np.ndarray) -> Any:
        return collate(self._rows, indices)

    def _prepared(self, chunks: Iterator[Any]) -> Iterator[Any]:
        return self._watched(chunks) if self.is_verbatim else map(self._converted, chunks)

    def _watched(self, chunks: Iterator[Any]) -> Iterator[Any]:
        """With `scale_actions` unset, any other source would scale actions that leave [-1, 1]."""
        first = next(chunks)
        actions: Any = first.get("action") if isinstance(first, dict) else None
        is_continuous = isinstance(actions, torch.Tensor) and actions.is_floating_point()
        if is_continuous and self.request.settings.scale_actions is None and actions.abs().max() > 1:
            warn("The dataset's actions leave [-1, 1]. Set offline.scale_actions: True scales them, False keeps them.")
        yield first
        yield from chunks

    def _converted(self, chunk: Any) -> Any:
        rows = tensors_of(with_views(table_of(chunk), self.request.wanted))
        self.scaling.check_actions(rows)
        return rows

    def check_resize(self, rows: int) -> None:
        raise DataError(
            "A map-style dataset's rows cannot share a batch with another source's. "
            "Make an OfflineDataset of them: OfflineDataset.from_arrays."
        )

    def fingerprint(self) -> dict[str, str]:
        return {"transitions": str(self.size)}


def size_of(dataset: Any) -> int:
    if isinstance(dataset, str | bytes | Mapping) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    ):
        raise DataError(
            f"The dataset is a {type(dataset).__name__}. Pass an OfflineDataset, as load_dataset(path) returns, "
            "or any dataset with __len__ and __getitem__."
        )
    if not len(dataset):
        raise DataError("The dataset has no rows.")
    return len(dataset)


def collate(dataset: MapStyleDataset, indices: np.ndarray) -> Any:
    try:
        rows = [dataset[index] for index in indices.tolist()]
    except StopIteration as error:  # it would pass for the end of a loop
        raise DataError("The dataset raised StopIteration.") from error
    # DI-engine's collectors save treetensors as rows, which are not mappings.
    batch = default_collate([row.json() if hasattr(row, "json") else row for row in rows])
    return map_tree(_single_precision, batch) if isinstance(batch, Mapping) else batch


def with_views(table: Table, wanted: ViewSpec) -> Table:
    """Scale rewards and encode actions. N-step returns, windows and next actions are the dataset's own to give."""
    needs_episodes = wanted.view.lookback or wanted.view.chunks
    return (wanted if needs_episodes else replace(wanted, view=PLAIN)).of_table(table)


def _single_precision(values: Any) -> Any:
    return values.float() if isinstance(values, torch.Tensor) and values.dtype == torch.float64 else values
