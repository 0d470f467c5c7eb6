"""Held-out data of any kind, as a numbered sequence of batches that goes round."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.scaling import tensors_of
from ding_ext.data.dataset.views import ViewSpec
from ding_ext.data.formats.load import load_dataset
from ding_ext.data.sampling.iterated import Iterated, is_iterated
from ding_ext.data.sampling.sources import RowSource
from ding_ext.data.sampling.training_data import Minibatches, TrainingData
from ding_ext.data.stream.files import FileStream
from ding_ext.data.stream.reading import Reading
from ding_ext.data.table import Table, rows_in
from ding_ext.tree import map_tree

#: Files of fewer bytes than this are read in less time than a worker takes to start.
_SMALL_STREAM = 4 << 20


@dataclass(frozen=True)
class HeldBatch:
    #: Gives a new copy of the batch, in the log's units. An evaluator does not call it for another's batch.
    raw: Callable[[], Any]
    #: False for the rows of a map-style dataset, which the policy gets as they are.
    scaled: bool = True
    dataset: OfflineDataset | None = None
    rows: np.ndarray | None = None
    #: Its place among the sources of a mix.
    source: int | None = None

    @property
    def in_episodes(self) -> bool:
        return self.dataset is not None

    def timesteps(self) -> torch.Tensor:
        dataset, rows, episodes = self._places()
        return torch.from_numpy(rows - dataset.log.starts[episodes])

    def successes(self, least_return: float | None) -> torch.Tensor:
        """Whether each row's episode earned that much; by default, the mean."""
        dataset, _, episodes = self._places()
        least = dataset.episode_returns.mean() if least_return is None else least_return
        return torch.from_numpy(dataset.log.returns[episodes] >= least)

    def _places(self) -> tuple[OfflineDataset, np.ndarray, np.ndarray]:
        assert self.dataset is not None and self.rows is not None
        rows = self.dataset.log_rows(self.rows)
        return self.dataset, rows, self.dataset.log.episode_of(rows)


class HeldOut(Protocol):
    def batches(self, position: int, count: int | None) -> Iterator[tuple[int, HeldBatch]]:
        """`count` batches from the `position`th on, or with None one whole pass; each with a number to seed by."""

    def fingerprint(self) -> dict[str, str]: ...

    def origin(self) -> dict[str, Any] | None: ...

    def close(self) -> None: ...


class _Indexed:
    def __init__(self, data: Any, batch_size: int, wanted: ViewSpec) -> None:
        self._data = data
        self._source = data.viewed(wanted) if isinstance(data, OfflineDataset) else RowSource(data)
        size = len(data)
        # Batches of even size, so that none is a single row, which some policies cannot take.
        self._bounds = np.linspace(0, size, math.ceil(size / batch_size) + 1).round().astype(int)

    def batches(self, position: int, count: int | None) -> Iterator[tuple[int, HeldBatch]]:
        in_a_pass = len(self._bounds) - 1
        for number in range(in_a_pass) if count is None else range(position, position + count):
            index = number % in_a_pass
            yield index, self._batch(np.arange(self._bounds[index], self._bounds[index + 1]))

    def _batch(self, rows: np.ndarray) -> HeldBatch:
        source = self._source
        if isinstance(source, RowSource):
            return HeldBatch(lambda: source.gather(rows), scaled=False)
        return HeldBatch(lambda: source.gather(rows), dataset=self._data, rows=rows)

    def fingerprint(self) -> dict[str, str]:
        return self._source.fingerprint()

    def origin(self) -> dict[str, Any] | None:
        data = self._data
        if not isinstance(data, OfflineDataset) or data.log.origin is None:
            return None
        found = {"load": data.log.origin, "episodes": data.episode_numbers.tolist(), "checksum": data.checksum()}
        return {**found, "stretch": data.log.stretch} if data.log.stretch else found

    def close(self) -> None:
        """Nothing is open."""


class _Sequential:
    """For data that can only be read from its start."""

    def __init__(self, one_pass: Callable[[], Iterator[Table]]) -> None:
        self._one_pass = one_pass
        self._tables: Generator[Table, None, None] | None = None
        self._position = 0

    def batches(self, position: int, count: int | None) -> Iterator[tuple[int, HeldBatch]]:
        if count is None:
            yield from ((number, _held(table)) for number, table in enumerate(self._one_pass()))
            return
        if self._tables is None or position < self._position:
            self._tables, self._position = (table for _ in itertools.count() for table in self._one_pass()), 0
        while self._position < position + count:
            table, self._position = next(self._tables), self._position + 1
            if self._position > position:
                yield self._position - 1, _held(table)

    def fingerprint(self) -> dict[str, str]:
        return {}

    def origin(self) -> dict[str, Any] | None:
        return None

    def close(self) -> None:
        if self._tables is not None:
            self._tables.close()
        self._tables = None


class _Streamed(_Sequential):
    """Its workers last from one evaluation to the next, as starting one takes seconds."""

    def __init__(self, stream: FileStream, batch_size: int, wanted: ViewSpec, timeout: float) -> None:
        self._stream, once = stream, stream._once()
        if self.origin() is not None and sum(path.stat().st_size for path in stream._files) < _SMALL_STREAM:
            once._workers = 0
        self._reading = Reading(once, wanted, timeout)
        super().__init__(lambda: once._tables(batch_size, self._reading))

    def fingerprint(self) -> dict[str, str]:
        return self._stream._fingerprint()

    def origin(self) -> dict[str, Any] | None:
        stream = self._stream
        read = stream._read or partial(load_dataset)
        if stream._make_transform is not None or not isinstance(read, partial) or read.func is not load_dataset:
            return None
        reading = {name: value for name, value in read.keywords.items() if name != "trust_pickle"}
        return {"load": {"path": list(map(str, stream._files)), **reading}, "episodes": None}

    def close(self) -> None:
        super().close()
        self._reading.close()


class _Several:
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


def _held(table: Table) -> HeldBatch:
    return HeldBatch(lambda: tensors_of(map_tree(np.array, table)))


def _in_order(data: TrainingData, size: int, wanted: ViewSpec, timeout: float) -> Iterator[Table]:
    if data.iterators is not None:
        yield from (
            wanted.of_table(table) for each in data.iterators for table in Iterated(each, size, timeout).one_pass()
        )
        return
    table = data._rows(wanted)
    for shard in TrainingData(batch=table).shard(math.ceil(rows_in(table) / size)):
        if shard.batch is not None and rows_in(shard.batch):
            yield shard.batch


def are_sources(data: Any) -> bool:
    """A list may also be a map-style dataset, or batches."""
    kinds = OfflineDataset | FileStream | TrainingData | Minibatches
    return isinstance(data, list | tuple) and any(isinstance(each, kinds) for each in data[:100])


def held_out_of(data: Any, batch_size: int, wanted: ViewSpec, timeout: float) -> HeldOut:
    if are_sources(data):
        return _Several([None if each is None else held_out_of(each, batch_size, wanted, timeout) for each in data])
    if isinstance(data, FileStream):
        return _Streamed(data, batch_size, wanted, timeout)
    if isinstance(data, TrainingData):
        return _Sequential(lambda: _in_order(data, batch_size, wanted, timeout))
    if isinstance(data, Minibatches):
        return _Sequential(lambda: data._tables(wanted))
    if isinstance(data, Iterated) or is_iterated(data):
        source = data if isinstance(data, Iterated) else Iterated(data, batch_size, timeout)
        return _Sequential(lambda: map(wanted.of_table, source.one_pass()))
    return _Indexed(data, batch_size, wanted)
