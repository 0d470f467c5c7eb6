"""Held-out data of any kind, as a numbered sequence of batches that goes round."""

import copy
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import tensors_of
from ding_ext.data.dataset.views import ViewSpec
from ding_ext.data.formats.paths import stored_size
from ding_ext.data.sources.di_engine import STATES, Statistics, statistics_of
from ding_ext.data.sources.file_stream import FileReader, FileStream
from ding_ext.data.sources.iterables import BatchIterable, yields_batches
from ding_ext.data.sources.map_style import collate, size_of, with_views
from ding_ext.data.sources.scaling import knows_rows, scales
from ding_ext.data.sources.training_data import Minibatches, TrainingData
from ding_ext.data.table import Table, rows_in, table_of
from ding_ext.errors import SettingError
from ding_ext.spec.processor import Processor
from ding_ext.training.batches import BatchBuilder
from ding_ext.tree import Tree, map_tree

#: Files of fewer bytes than this are read in less time than a worker takes to start.
_SMALL_STREAM = 4 << 20


@dataclass(frozen=True)
class HeldBatch:
    #: Gives a new copy of the batch. An evaluator does not call it for another evaluator's batch.
    read: Callable[[], Any]
    is_map_style: bool = False
    #: Set if DI-engine has normalised the observations.
    statistics: Statistics | None = None
    #: The dataset and the batch's indices in it, if it knows its episodes.
    dataset: OfflineDataset | None = None
    indices: np.ndarray | None = None
    #: Its place among the sources of a mix.
    source: int | None = None

    def raw(self) -> Any:
        """A new copy of the batch, in the log's units."""
        return self.read() if self.statistics is None else self.statistics.undo(self.read())

    def for_policy(self, build: BatchBuilder, processor: Processor, device: torch.device) -> Any:
        """A new copy of the batch, processed as the run's training batches are."""
        rows = self.raw()
        if self.statistics is not None and not isinstance(rows, dict):
            rows[STATES] = processor(rows[STATES], batch_dims=2)
            return build(rows, None, device)
        if self.is_map_style and not knows_rows(processor) and not scales(processor):
            return build(rows, None, device)
        if self.is_map_style:
            rows = tensors_of(with_views(table_of(rows), build.wanted))
        return build(rows, processor, device)

    def timesteps(self) -> torch.Tensor:
        dataset, rows, episodes = self._places()
        return torch.from_numpy(rows - dataset.log.starts[episodes])

    def history(self, steps: int) -> Tree:
        if self.dataset is None or self.indices is None:
            raise SettingError("A reference with a history needs held-out episodes, as an OfflineDataset has them.")
        return self.dataset.history_at(self.indices, steps)

    def successes(self, least_return: float | None) -> torch.Tensor:
        """Whether each row's episode earned that much; by default, the mean return."""
        dataset, _, episodes = self._places()
        least = dataset.episode_returns.mean() if least_return is None else least_return
        return torch.from_numpy(dataset.log.returns[episodes] >= least)

    def _places(self) -> tuple[OfflineDataset, np.ndarray, np.ndarray]:
        assert self.dataset is not None and self.indices is not None
        rows = self.dataset.log_rows(self.indices)
        return self.dataset, rows, self.dataset.log.episode_of(rows)


class HeldOut:
    """As it stands, no data at all."""

    def batches(self, position: int, count: int | None) -> Iterator[tuple[int, HeldBatch]]:
        """`count` batches from the `position`th on, or with None one whole pass; each with a number to seed by."""
        return iter(())

    def fingerprint(self) -> dict[str, str]:
        return {}

    def origin(self) -> dict[str, Any] | None:
        """How to load the data again, if that is known."""
        return None

    def close(self) -> None:
        """Release workers and open iterators."""


class _Indexed(HeldOut):
    """An OfflineDataset or a map-style dataset."""

    def __init__(self, data: Any, batch_size: int, wanted: ViewSpec) -> None:
        self._data = data
        self._viewed = data.viewed(wanted) if isinstance(data, OfflineDataset) else None
        self._statistics = statistics_of(data)
        size = size_of(data)
        # Batches of even size, so that none is a single row, which some policies cannot take.
        self._bounds = np.linspace(0, size, math.ceil(size / batch_size) + 1).round().astype(int)

    def batches(self, position: int, count: int | None) -> Iterator[tuple[int, HeldBatch]]:
        per_pass = len(self._bounds) - 1
        for step in range(per_pass) if count is None else range(position, position + count):
            number = step % per_pass
            indices = np.arange(self._bounds[number], self._bounds[number + 1])
            if self._viewed is None:
                batch = HeldBatch(partial(collate, self._data, indices), is_map_style=True, statistics=self._statistics)
            else:
                batch = HeldBatch(partial(self._viewed.gather, indices), dataset=self._data, indices=indices)
            yield number, batch

    def fingerprint(self) -> dict[str, str]:
        return {"transitions": str(len(self._data))} if self._viewed is None else self._viewed.fingerprint()

    def origin(self) -> dict[str, Any] | None:
        data = self._data
        if self._viewed is None or data.log.origin is None:
            return None
        found = {"load": data.log.origin, "episodes": data.episode_numbers.tolist(), "checksum": data.checksum()}
        return {**found, "stretch": data.log.stretch} if data.log.stretch else found


class _Sequential(HeldOut):
    """Data that can only be read from its start."""

    def __init__(self, one_pass: Callable[[], Iterator[Table]], statistics: Statistics | None = None) -> None:
        self._one_pass = one_pass
        self._statistics = statistics
        self._tables: Generator[Table, None, None] | None = None
        self._position = 0

    def batches(self, position: int, count: int | None) -> Iterator[tuple[int, HeldBatch]]:
        if count is None:
            yield from enumerate(map(self._batch, self._one_pass()))
            return
        if self._tables is None or position < self._position:
            self._tables = (table for _ in itertools.count() for table in self._one_pass())
            self._position = 0
        while self._position < position + count:
            table = next(self._tables)
            self._position += 1
            if self._position > position:
                yield self._position - 1, self._batch(table)

    def _batch(self, table: Table) -> HeldBatch:
        return HeldBatch(lambda: tensors_of(map_tree(np.array, table)), statistics=self._statistics)

    def close(self) -> None:
        if self._tables is not None:
            self._tables.close()
        self._tables = None


class _Streamed(_Sequential):
    """One plain pass of a stream. Its workers last from one evaluation to the next, as starting one takes seconds."""

    def __init__(self, stream: FileStream, batch_size: int, wanted: ViewSpec, timeout: float) -> None:
        self._stream = stream
        once = copy.copy(stream)
        once.epochs = 1
        once.read_augmented = None
        if self.origin() is not None and sum(map(stored_size, stream.paths)) < _SMALL_STREAM:
            once.workers = 0
        self._reader = FileReader(once, wanted, timeout)
        super().__init__(partial(self._reader.tables, batch_size))

    def fingerprint(self) -> dict[str, str]:
        return FileReader(self._stream).fingerprint()

    def origin(self) -> dict[str, Any] | None:
        if self._stream.make_transform is not None or (reading := self._stream.reading) is None:
            return None
        options = {name: value for name, value in reading.items() if name != "trust_pickle"}
        return {"load": {"path": list(map(str, self._stream.paths)), **options}, "episodes": None}

    def close(self) -> None:
        super().close()
        self._reader.close()


class _Mixed(HeldOut):
    """The held-out data of each source of a mix, or None for one that has none."""

    def __init__(self, parts: Sequence[HeldOut | None]) -> None:
        self._parts = {index: part for index, part in enumerate(parts) if part is not None}

    def batches(self, position: int, count: int | None) -> Iterator[tuple[int, HeldBatch]]:
        for index, part in self._parts.items():
            yield from ((number, replace(held, source=index)) for number, held in part.batches(position, count))

    def fingerprint(self) -> dict[str, str]:
        found = ((index, part.fingerprint()) for index, part in self._parts.items())
        return {f"source_{index}.{name}": value for index, own in found for name, value in own.items()}

    def origin(self) -> dict[str, Any] | None:
        first, *others = (part.origin() for part in self._parts.values())
        return None if first is None or None in others else {**first, "others": others}

    def close(self) -> None:
        for part in self._parts.values():
            part.close()


def _in_order(data: TrainingData, size: int, wanted: ViewSpec, timeout: float) -> Iterator[Table]:
    if data.iterators is not None:
        for each in data.iterators:
            yield from map(wanted.of_table, BatchIterable(each, size, timeout).one_pass())
        return
    table = data.table(wanted)
    for shard in TrainingData(batch=table).shard(math.ceil(rows_in(table) / size)):
        if shard.batch is not None and rows_in(shard.batch):
            yield shard.batch


def are_sources(data: Any) -> bool:
    """Tell the list of a mix's sources from a list of rows or of batches."""
    kinds = OfflineDataset | FileStream | TrainingData | Minibatches
    return isinstance(data, list | tuple) and any(isinstance(each, kinds) for each in data[:100])


def held_out_of(data: Any, batch_size: int, wanted: ViewSpec, timeout: float) -> HeldOut:
    if data is None:
        return HeldOut()
    if are_sources(data):
        return _Mixed([None if each is None else held_out_of(each, batch_size, wanted, timeout) for each in data])
    if isinstance(data, FileStream):
        return _Streamed(data, batch_size, wanted, timeout)
    if isinstance(data, TrainingData):
        statistics = statistics_of(data.iterators[0]) if data.iterators else None
        return _Sequential(partial(_in_order, data, batch_size, wanted, timeout), statistics)
    if isinstance(data, Minibatches):
        return _Sequential(partial(data.tables, wanted))
    if isinstance(data, BatchIterable) or yields_batches(data):
        iterable = data if isinstance(data, BatchIterable) else BatchIterable(data, batch_size, timeout)
        return _Sequential(lambda: map(wanted.of_table, iterable.one_pass()), statistics_of(data))
    return _Indexed(data, batch_size, wanted)
