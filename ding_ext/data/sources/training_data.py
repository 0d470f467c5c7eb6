"""Data in the shapes that other systems hand over, cut into shards and minibatches."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import numpy as np

from ding_ext.data.dataset.offline import OfflineDataset
from ding_ext.data.dataset.views import ViewSpec
from ding_ext.data.episodes.log import rows_of
from ding_ext.data.order import RowOrder
from ding_ext.data.sources.iterables import BatchIterable
from ding_ext.data.table import Table, joined, rows_in, table_of, taken
from ding_ext.deadline import slices
from ding_ext.errors import DataError, SettingError, describe, warn
from ding_ext.settings import whole_number
from ding_ext.tree import map_tree, slice_rows

SEQ_LENS = "seq_lens"
LOOKBACK = "lookback"
_FLAGS = ("terminated", "truncated")
#: Seconds to wait for a reference before it counts as lost.
_REFERENCE_TIMEOUT = 300


def even_sizes(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


def _even_slices(total: int, parts: int) -> list[slice]:
    bounds = itertools.accumulate(even_sizes(total, parts), initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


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
        #: The name of the argument that was given.
        self.kind = given[0]
        content = kinds[self.kind]
        if batch is None and not isinstance(content, list | tuple):
            raise DataError(f"{self.kind} must be a list, not a {type(content).__name__}.")
        ray = sys.modules.get("ray")  # whoever holds a ref has imported it
        for each in batch_refs or episode_refs or ():
            if not isinstance(each, futures.Future) and not (ray is not None and isinstance(each, ray.ObjectRef)):
                raise DataError(f"{self.kind} holds Ray object refs or futures, not a {type(each).__name__}.")
        for each in iterators or ():
            BatchIterable(each, 1)  # it refuses what cannot be iterated
        self.batch = None if batch is None else _batch_of(batch)
        self.batches = None if batches is None else [_batch_of(each) for each in batches]
        self.episodes = None if episodes is None else [each for each in map(_episode_of, episodes) if rows_in(each)]
        self.batch_refs, self.episode_refs, self.iterators = (
            None if each is None else list(each) for each in (batch_refs, episode_refs, iterators)
        )
        #: Why each lost reference was lost.
        self.faults: list[str] = []
        #: If this is a shard, all the shards of the same data.
        self.siblings = [self]

    def __repr__(self) -> str:
        return f"TrainingData({self.kind})"

    @property
    def lost(self) -> int:
        """References that could not be resolved, the last time that they were needed."""
        return len(self.faults)

    def shard(self, n: int, lookback: int = 1) -> list[TrainingData]:
        """`n` parts whose sizes differ by at most one: in rows, sequences, batches, references or steps.

        An episode that is cut goes on in the next shard, with its `lookback` earlier steps under that key.
        """
        n = whole_number("n", n)
        lookback = whole_number("lookback", lookback, least=0)
        if self.iterators is not None and len(self.iterators) != n:
            raise DataError(f"There are {len(self.iterators)} iterators for {n} shards. Give one for each.")
        parts: list[Any] = []
        if self.episodes is not None:
            parts += _cut_evenly(self.episodes, even_sizes(sum(map(rows_in, self.episodes)), n), lookback)
        elif self.batch is not None:
            parts += [_sequences(self.batch, part) for part in _even_slices(len(_lengths(self.batch)), n)]
        else:
            items = self.batches or self.batch_refs or self.episode_refs or self.iterators or []
            parts += [items[part] for part in _even_slices(len(items), n)]
        shards = [TrainingData(**{self.kind: part}) for part in parts]
        for shard in shards:
            shard.siblings = shards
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

    def own_table(self, wanted: ViewSpec) -> Table | None:
        """All its rows, with references resolved; None if it has none."""
        episodes = self.episodes
        batches = self.batches if self.batch is None else [self.batch]
        if self.episode_refs is not None:
            found, self.faults = _resolve(self.episode_refs)
            episodes = [each for each in map(_episode_of, found) if rows_in(each)]
        elif self.batch_refs is not None:
            found, self.faults = _resolve(self.batch_refs)
            batches = [_batch_of(each) for each in found]
        if episodes:
            return transitions_in(episodes, wanted)
        batches = [each for each in batches or () if len(_lengths(each))]
        return wanted.of_table(joined(batches)) if batches else None

    def table(self, wanted: ViewSpec) -> Table:
        """An empty shard borrows another's rows, so that its learner does not leave the others waiting."""
        for shard in (self, *(other for other in self.siblings if other is not self)):
            if (table := shard.own_table(wanted)) is not None:
                return table
        if faults := [fault for shard in self.siblings for fault in shard.faults]:
            raise DataError(f"All {len(faults)} references with any rows are lost. The first: {faults[0]}")
        raise DataError("The TrainingData has no rows.")

    def shard_table(self, rank: int, count: int, wanted: ViewSpec) -> Table:
        """One learner's rows. Views that look ahead are taken before sharding, which would cut them short."""
        if self.episodes and wanted.view.looks_ahead:
            return TrainingData(batch=self.table(wanted)).shard_table(rank, count, ViewSpec())
        shard = self.shard(count, lookback=wanted.view.lookback)[rank]
        table = shard.table(wanted)
        self.faults = shard.faults
        return table


def _resolve(references: list[Any]) -> tuple[list[Any], list[str]]:
    """The values, with lists flattened, and why each lost reference was lost."""
    values, faults = [], []
    for reference in references:
        future = reference if isinstance(reference, futures.Future) else reference.future()
        try:
            any(futures.wait([future], wait).done for wait in slices(_REFERENCE_TIMEOUT))
            value = future.result(0)
        except Exception as error:
            faults.append(describe(error).strip().rpartition("\n")[2])
        else:
            values += value if isinstance(value, list) else [value]
    if faults:
        warn(f"{len(faults)} of {len(references)} references are lost, and are skipped. The first: {faults[0]}")
    return values, faults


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


def _sequences(batch: Table, part: slice) -> Table:
    lengths = _lengths(batch)
    rows = slice_rows(batch, slice(lengths[: part.start].sum(), lengths[: part.stop].sum()))
    return {**rows, SEQ_LENS: lengths[part]} if SEQ_LENS in batch else rows


def _episode_of(given: Any) -> Table:
    """Check an episode, and give it `next_obs`, `terminated` and `truncated`, with a row for each step."""
    if not isinstance(given, Mapping) or not {"obs", "action", "reward"} <= set(given):
        raise DataError(f"An episode is a mapping with obs, action and reward, not {given!r:.60}.")
    steps = {name: value for name, value in given.items() if name not in ("obs", "done", LOOKBACK, *_FLAGS)}
    episode = table_of(steps)
    obs = table_of({"obs": given["obs"]})["obs"]
    length = rows_in(episode)
    ended = bool(np.any(given.get("terminated", given.get("done", False))))
    if "next_obs" not in episode:
        if rows_in(obs) != length + 1 and not (ended and rows_in(obs) == length):
            raise DataError(
                f"An episode of {length} steps has {rows_in(obs)} observations. Give one more, or next_obs."
            )
        episode["next_obs"] = slice_rows(obs, np.arange(1, length + 1).clip(max=rows_in(obs) - 1))
        obs = slice_rows(obs, slice(length))
    last = np.arange(length) == length - 1
    episode = table_of({"obs": obs, **episode, "terminated": last & ended, "truncated": last & (not ended)})
    return {**episode, LOOKBACK: table_of(given[LOOKBACK])} if given.get(LOOKBACK) else episode


def _cut_evenly(episodes: Sequence[Table], sizes: Sequence[int], lookback: int) -> list[list[Table]]:
    """Deal the episodes out, in order, into shards of these numbers of steps, cutting episodes where needed."""
    shards: list[list[Table]] = []
    index = start = 0
    for size in sizes:
        shards.append([])
        while size:
            length = rows_in(episodes[index])
            stop = min(start + size, length)
            shards[-1].append(_piece(episodes[index], start, stop, lookback))
            size -= stop - start
            index, start = (index + 1, 0) if stop == length else (index, stop)
    return shards


def _piece(episode: Table, start: int, stop: int, lookback: int) -> Table:
    """A piece that is cut short counts as truncated, so that values bootstrap there."""
    if (start, stop) == (0, rows_in(episode)):
        return episode
    whole, before = _with_lookback(episode)
    piece = slice_rows(whole, slice(before + start, before + stop))
    piece["truncated"] = (np.arange(stop - start) == stop - start - 1) & ~piece["terminated"]
    earlier = slice_rows(whole, slice(max(before + start - lookback, 0), before + start))
    return {**piece, LOOKBACK: earlier} if rows_in(earlier) else piece


def _with_lookback(episode: Table) -> tuple[Table, int]:
    own = {name: values for name, values in episode.items() if name != LOOKBACK}
    return (joined([episode[LOOKBACK], own]), rows_in(episode[LOOKBACK])) if LOOKBACK in episode else (own, 0)


def transitions_in(episodes: Sequence[Table], wanted: ViewSpec) -> Table:
    """A row for each step. Frames and histories reach into the look-back, whose own steps are another shard's."""
    wholes, before = zip(*map(_with_lookback, episodes), strict=True)
    dataset = OfflineDataset.from_arrays(**joined(wholes)).viewed(wanted)
    lengths = np.array([rows_in(episode) for episode in episodes])
    return table_of(dataset[rows_of((lengths + before).cumsum() - lengths, lengths)])


class ShuffledTable:
    """Endless minibatches of a table. A position is the number of rows, or of sequences, drawn so far."""

    def __init__(self, table: Table, seed: int) -> None:
        self.table = table
        self._lengths = _lengths(table)
        self.epoch_length = len(self._lengths)
        self._order = RowOrder(self.epoch_length, seed)
        self._starts = self._lengths.cumsum() - self._lengths if SEQ_LENS in table else None

    def minibatch(self, position: int, size: int | None) -> tuple[Table, int]:
        """A copy of `size` rows, and the next position. Of sequences it takes the fewest that have that many rows."""
        if size is None:
            return map_tree(np.copy, self.table), position + self.epoch_length
        drawn = self._order.rows(position, size)
        if self._starts is None:
            return taken(self.table, drawn), position + size
        drawn = drawn[: self._lengths[drawn].cumsum().searchsorted(size) + 1]
        columns = {name: values for name, values in self.table.items() if name != SEQ_LENS}
        batch = taken(columns, rows_of(self._starts[drawn], self._lengths[drawn]))
        return {**batch, SEQ_LENS: self._lengths[drawn]}, position + len(drawn)


@dataclass(frozen=True)
class Minibatches:
    """Iterate over it, as often as you like, or give it to a fetcher or to the evaluator."""

    data: TrainingData
    size: int | None
    epochs: int
    total: int | None
    seed: int

    def __len__(self) -> int:
        if self.total is not None or self.size is None:  # no reference need be resolved
            return self.count_for(0)
        return self.count_for(max(rows_in(shard.table(ViewSpec())) for shard in self.data.siblings))

    def __iter__(self) -> Iterator[Table]:
        return self.tables(ViewSpec())

    def tables(self, wanted: ViewSpec) -> Iterator[Table]:
        shuffled = ShuffledTable(self.data.table(wanted), self.seed)
        position = 0
        for _ in range(len(self)):
            batch, position = shuffled.minibatch(position, self.size)
            yield batch

    def count_for(self, most_rows: int) -> int:
        """The number of minibatches that every shard gives, if the largest has that many rows."""
        return self.total or (self.epochs if self.size is None else math.ceil(self.epochs * most_rows / self.size))
