"""Several sources, each with a fixed number of rows in every batch, and with its own order and position."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ding_ext.data.dataset.mixing import alike, kept_columns, require_shares, rows_of_each
from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.views import Batch
from ding_ext.data.order import derived_seed
from ding_ext.data.sources.base import Learner, Request, Source
from ding_ext.data.sources.dataset import DatasetSource, summary
from ding_ext.data.sources.file_stream import FileStream
from ding_ext.data.sources.iterables import yields_batches
from ding_ext.data.sources.iterator import IteratorSource
from ding_ext.data.sources.map_style import MapStyleSource
from ding_ext.data.sources.scaling import columns_to_fit
from ding_ext.data.sources.shard import ShardSource
from ding_ext.data.sources.stream import StreamSource
from ding_ext.data.sources.training_data import Minibatches, TrainingData
from ding_ext.data.table import Table, require_same_layout
from ding_ext.errors import DataError, SettingError
from ding_ext.tree import leaves, map_tree, stack_rows


def source_for(request: Request, data: Any, iterable: bool | None = None) -> Source:
    """The source that reads `data`. `iterable` says how to take a user's own object; by default its form tells."""
    if isinstance(data, FileStream):
        return StreamSource(request, data)
    if isinstance(data, Minibatches):
        return ShardSource(request, data)
    if iterable is None:
        iterable = data.iterators is not None if isinstance(data, TrainingData) else yields_batches(data)
    if iterable:
        return IteratorSource(request, data)
    if isinstance(data, TrainingData):
        return ShardSource(request, data)
    return DatasetSource(request, data) if isinstance(data, OfflineDataset) else MapStyleSource(request, data)


class MixSource(Source):
    """A batch holds the first source's rows, then the second's, and so on. One scaling is fitted on all of them."""

    def __init__(self, request: Request, data: Any) -> None:
        super().__init__(request)
        self._shares = request.settings.mix or []
        if not isinstance(data, list | tuple):
            raise SettingError("offline.mix is set. Give the fetcher a list of sources, one for each share.")
        require_shares(self._shares, len(data))
        if all(isinstance(each, OfflineDataset) for each in data):
            data = alike(data)
        seeds = [request.seed, *(derived_seed(request.seed, index) for index in range(1, len(data)))]
        self.parts = [source_for(replace(request, seed=seed), each) for seed, each in zip(seeds, data, strict=True)]
        self._in_memory = [part for part in self.parts if isinstance(part, DatasetSource)]
        #: The columns that all parts have, once the first rows have shown them.
        self._columns: list[str] = []
        if self._in_memory == self.parts:
            self.dataset = OfflineDataset.join([part.dataset for part in self._in_memory])
            self.batches_per_chunk = max(part.batches_per_chunk for part in self.parts)
        self.resize(self.batch_size, self.batches_per_chunk)

    def start(self, learner: Learner) -> None:
        super().start(learner)
        for part in self.parts:
            part.start(learner)

    def fit(self) -> None:
        super().fit()
        for part in self.parts:
            part.scaling.use(self.scaling.processor)

    def sample(self) -> Table | None:
        samples = [sample for part in self.parts if (sample := part.sample()) is not None]
        if not samples:
            return None
        samples = list(map(columns_to_fit, samples))
        _shared_columns(samples)
        return stack_rows(samples, np.concatenate)

    def read(self) -> Batch:
        chunks = [part.read() for part in self.parts]
        self._columns = self._columns or _shared_columns(chunks)
        return interleave(chunks, self._columns, self.batches_per_chunk)

    def advance(self) -> None:
        """The epoch is that of the part which has had the fewest."""
        self.drawn = 0
        self.epoch = sys.maxsize
        for part in self.parts:
            part.advance()
            self.drawn += part.drawn
            self.ended |= part.ended
            if part.epoch < self.epoch:
                self.epoch = part.epoch

    def check_resize(self, rows: int) -> None:
        for part, own in zip(self.parts, rows_of_each(self._shares, rows), strict=True):
            part.check_resize(own)

    def resize(self, rows: int, batches_per_chunk: int = 1) -> None:
        super().resize(rows, batches_per_chunk)
        for part, own in zip(self.parts, rows_of_each(self._shares, rows), strict=True):
            part.resize(own, batches_per_chunk)

    def fingerprint(self) -> dict[str, str]:
        found = enumerate(part.fingerprint() for part in self.parts)
        return {f"source_{index}.{name}": value for index, own in found for name, value in own.items()}

    def describe(self) -> dict[str, Any]:
        return {} if self.dataset is None else summary(self._in_memory)

    def state(self) -> dict[str, Any]:
        return {"sources": [part.state() for part in self.parts]}

    def restore(self, state: dict[str, Any]) -> None:
        for part, own in zip(self.parts, state["sources"], strict=True):
            part.restore(own)
        self.drawn = sum(part.drawn for part in self.parts)
        self.ended = any(part.ended for part in self.parts)

    def close(self) -> None:
        for part in self.parts:
            part.close()


def interleave(chunks: Sequence[Batch], columns: Sequence[str], batches: int = 1) -> Batch:
    """Join chunks of `batches` batches each into one: every chunk's first batch, then every chunk's second, ..."""

    def join(*values: torch.Tensor) -> torch.Tensor:
        if batches == 1:
            return torch.cat(values)
        return torch.cat([each.unflatten(0, (batches, -1)) for each in values], 1).flatten(0, 1)

    return {name: map_tree(join, *(chunk[name] for chunk in chunks)) for name in columns}


def _shared_columns(chunks: Sequence[Any]) -> list[str]:
    """The columns to keep, which must agree in shape. Their types may differ, but not the kind of action."""
    if not all(isinstance(chunk, dict) for chunk in chunks):
        raise DataError("Only sources with named columns can be mixed, and one gives tuples.")
    kept = kept_columns(chunks)
    layouts = [_shapes({name: chunk[name] for name in names}) for chunk, names in zip(chunks, kept, strict=True)]
    for index, layout in enumerate(layouts):
        require_same_layout(layouts[0], layout, "source 0", f"source {index}")
    return kept[0]


def _shapes(chunk: Batch) -> dict[str, str]:
    shapes = {name: str(list(values.shape[1:])) for name, values in leaves(chunk).items()}
    if "action" in shapes:
        shapes["action"] = ("continuous" if "float" in str(chunk["action"].dtype) else "discrete") + shapes["action"]
    return shapes
