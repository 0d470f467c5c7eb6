"""Data in the shapes that other systems hand over, cut into shards and minibatches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ding_ext.data.dataset.views import ViewSpec
from ding_ext.data.episodes.log import rows_of
from ding_ext.data.order import RowOrder
from ding_ext.data.sampling.iterated import Iterated
from ding_ext.data.sampling.references import is_reference, resolved
from ding_ext.data.sampling.slices import cut_evenly, episode_of, transitions_in
from ding_ext.data.table import Table, joined, rows_in, table_of, taken
from ding_ext.errors import DataError, SettingError
from ding_ext.settings import whole_number
from ding_ext.tree import slice_rows

SEQ_LENS = "seq_lens"


def even_sizes(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


class TrainingData:
    """Exactly one of: a batch, batches, episodes, references to either, or an iterator for each shard.

    A batch maps names to equally long columns. If it has `seq_lens`, its rows are sequences of those lengths, which
    stay together. An episode maps `obs`, `action`, `reward` and perhaps `terminated` to its steps, with `next_obs` or
    one more observation. A reference is a Ray object ref or a future, of one or of a list.
    """

    def __init__(
        self,
        *,
        batch: Mapping[str, Any] | None = None,
        batches: Sequence[Mapping[str, Any]] | None = None,
        episodes: Sequence[Mapping[str, Any]] | None = None,
        batch_refs: Sequence[Any] | None = None,
        episode_refs: Sequence[Any] | None = None,
        iterators: Sequence[Any] | None = None,
    ) -> None:
        kinds = dict(batch=batch, batches=batches, episodes=episodes, batch_refs=batch_refs)
        kinds.update(episode_refs=episode_refs, iterators=iterators)
        given = [name for name, value in kinds.items() if value is not None]
        if len(given) != 1:
            raise DataError(
                f"TrainingData takes exactly one of {', '.join(kinds)}; not {' and '.join(given) or 'none'}."
            )
        self._kind, content = given[0], kinds[given[0]]
        if batch is None and not isinstance(content, list | tuple):
            raise DataError(f"{self._kind} must be a list, not a {type(content).__name__}.")
        for each in (*(batch_refs or ()), *(episode_refs or ())):
            if not is_reference(each):
                raise DataError(f"{self._kind} holds Ray object refs or futures, not a {type(each).__name__}.")
        for each in iterators or ():
            Iterated(each, 1)
        self.batch = None if batch is None else _batch_of(batch)
        self.batches = None if batches is None else [_batch_of(each) for each in batches]
        self.episodes = None if episodes is None else [each for each in map(episode_of, episodes) if rows_in(each)]
        self.batch_refs, self.episode_refs, self.iterators = (
            None if each is None else list(each) for each in (batch_refs, episode_refs, iterators)
        )
        self._faults: list[str] = []
        #: All the shards, if this is one.
        self._shards = [self]

    def __repr__(self) -> str:
        return f"TrainingData({self._kind})"

    @property
    def lost(self) -> int:
        """References that could not be resolved, the last time that they were needed."""
        return len(self._faults)

    def shard(self, n: int, lookback: int = 1) -> list[TrainingData]:
        """`n` parts whose sizes differ by at most one: in rows, sequences, batches, references or steps.

        An episode that is cut goes on in the next shard, with its `lookback` earlier steps under that key.
        """
        n, lookback = whole_number("n", n), whole_number("lookback", lookback, least=0)
        content, parts = getattr(self, self._kind), list[Any]()
        if self.iterators is not None and len(self.iterators) != n:
            raise DataError(f"There are {len(self.iterators)} iterators for {n} shards. Give one for each.")
        if self.episodes is not None:
            parts += cut_evenly(self.episodes, even_sizes(sum(map(rows_in, self.episodes)), n), lookback)
        else:
            count = len(content) if self.batch is None else len(_lengths(self.batch))
            bounds = itertools.pairwise(np.cumsum([0, *even_sizes(count, n)]))
            parts += [content[a:b] if self.batch is None else _sequences(self.batch, a, b) for a, b in bounds]
        shards = [TrainingData(**{self._kind: part}) for part in parts]
        for shard in shards:
            shard._shards = shards
        return shards

    def minibatches(
        self, size: int | None = None, *, epochs: int | None = None, total: int | None = None, seed: int = 0
    ) -> Minibatches:
        """Full minibatches of `size` rows, reshuffled each epoch: for `epochs` (one by default), or exactly `total`.

        With no `size`, all the rows go through once, as they are. All shards of the same data get the same number.
        """
        if epochs is not None and total is not None:
            raise SettingError("Give epochs or total, not both.")
        if self.iterators is not None:
            raise DataError("Iterators make their own batches. Pass the TrainingData to OfflineStreamFetcher.")
        size, epochs, total = (
            None if value is None else whole_number(name, value)
            for name, value in dict(size=size, epochs=epochs, total=total).items()
        )
        return Minibatches(self, size, epochs or 1, total, whole_number("seed", seed, least=0))

    def _own_rows(self, wanted: ViewSpec) -> Table | None:
        episodes, batches = self.episodes, [self.batch] if self.batch is not None else self.batches
        if self.episode_refs is not None:
            found, self._faults = resolved(self.episode_refs)
            episodes = [each for each in map(episode_of, found) if rows_in(each)]
        elif self.batch_refs is not None:
            found, self._faults = resolved(self.batch_refs)
            batches = [_batch_of(each) for each in found]
        if episodes:
            return transitions_in(episodes, wanted)
        batches = [each for each in batches or () if len(_lengths(each))]
        return wanted.of_table(joined(batches)) if batches else None

    def _rows(self, wanted: ViewSpec) -> Table:
        """A shard with nothing borrows another's rows, so that its learner does not leave the others waiting."""
        for shard in (self, *(other for other in self._shards if other is not self)):
            if (table := shard._own_rows(wanted)) is not None:
                return table
        if faults := [fault for shard in self._shards for fault in shard._faults]:
            raise DataError(f"All {len(faults)} references with any rows are lost. The first: {faults[0]}")
        raise DataError("The TrainingData has no rows.")


def _batch_of(given: Any) -> Table:
    if not isinstance(given, Mapping) or SEQ_LENS not in given:
        return table_of(given)
    table = table_of({name: values for name, values in given.items() if name != SEQ_LENS})
    lengths = np.asarray(given[SEQ_LENS], np.int64)
    if lengths.ndim != 1 or (lengths < 1).any() or lengths.sum() != rows_in(table):
        raise DataError(f"seq_lens must be positive and add up to the batch's {rows_in(table)} rows.")
    return {**table, SEQ_LENS: lengths}


def _lengths(batch: Table) -> np.ndarray:
    return batch[SEQ_LENS] if SEQ_LENS in batch else np.broadcast_to(1, rows_in(batch))


def _sequences(batch: Table, first: int, stop: int) -> Table:
    lengths = _lengths(batch)
    part = slice_rows(batch, slice(lengths[:first].sum(), lengths[:stop].sum()))
    return {**part, SEQ_LENS: lengths[first:stop]} if SEQ_LENS in batch else part


class Cycle:
    """Endless minibatches of a table. The place in it is one integer: the rows or sequences drawn so far."""

    def __init__(self, table: Table, size: int | None, seed: int) -> None:
        self.table, self._size, self._lengths = table, size, _lengths(table)
        self._order = RowOrder(len(self._lengths), seed)
        self._starts = self._lengths.cumsum() - self._lengths if SEQ_LENS in table else None

    def epoch(self, position: int) -> int:
        return position // len(self._lengths)

    def at(self, position: int) -> tuple[Table, int]:
        """A minibatch, and the position after it. Of sequences it takes the fewest that give `size` rows."""
        if self._size is None:
            return slice_rows(self.table, np.s_[:]), position + len(self._lengths)
        drawn = self._order.rows(position, self._size)
        if self._starts is None:
            return taken(self.table, drawn), position + self._size
        drawn = drawn[: self._lengths[drawn].cumsum().searchsorted(self._size) + 1]
        columns = {name: values for name, values in self.table.items() if name != SEQ_LENS}
        batch = taken(columns, rows_of(self._starts[drawn], self._lengths[drawn]))
        return {**batch, SEQ_LENS: self._lengths[drawn]}, position + len(drawn)


@dataclass(frozen=True)
class Minibatches:
    """Iterate over it, as often as you like, or give it to a fetcher or to the evaluator."""

    _data: TrainingData
    _size: int | None
    _epochs: int
    _total: int | None
    _seed: int

    def __len__(self) -> int:
        if self._total is not None or self._size is None:
            return self._total or self._epochs
        return self._count(max(rows_in(shard._rows(ViewSpec())) for shard in self._data._shards))

    def __iter__(self) -> Iterator[Table]:
        return self._tables(ViewSpec())

    def _tables(self, wanted: ViewSpec) -> Iterator[Table]:
        cycle, position = Cycle(self._data._rows(wanted), self._size, self._seed), 0
        for _ in range(len(self)):
            batch, position = cycle.at(position)
            yield batch

    def _count(self, most_rows: int) -> int:
        """Enough for the largest shard's epochs."""
        return self._total or (self._epochs if self._size is None else math.ceil(self._epochs * most_rows / self._size))
