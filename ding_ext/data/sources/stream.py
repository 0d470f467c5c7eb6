"""A FileStream. Each learner shuffles its own files, which its workers or the dedicated fetchers decode."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ding_ext.data.sources.base import Request, Shape, TableSource
from ding_ext.data.sources.decoding import Decoded
from ding_ext.data.sources.file_stream import FileReader, FileStream, ShuffleBuffer
from ding_ext.data.sources.training_data import even_sizes
from ding_ext.data.table import Table, joined
from ding_ext.errors import DataError
from ding_ext.tree import map_tree


def handovers(have: list[int], batch_size: int) -> tuple[list[int], list[tuple[int, int, int]], bool]:
    """One step of a finite stream, given the rows that each learner has, up to `(batch_size + 1) * learners`.

    Returns each learner's batch size, the `(giver, taker, rows)` that make up for those who have run out, and whether
    the step is the last. The last one takes all that is left, so that no later one could leave a learner with nothing.
    """
    learners = len(have)
    last = sum(have) < (batch_size + 1) * learners
    sizes = even_sizes(sum(have), learners) if last else [batch_size] * learners
    spare = [rows - size for rows, size in zip(have, sizes, strict=True)]
    moves = []
    for taker in range(learners):
        while spare[taker] < 0:
            giver = int(np.argmax(spare))
            rows = min(spare[giver], -spare[taker])
            spare[giver] -= rows
            spare[taker] += rows
            moves.append((giver, taker, rows))
    return sizes, moves, last


class StreamSource(TableSource):
    def __init__(self, request: Request, stream: FileStream) -> None:
        super().__init__(request)
        self._stream = stream
        self._reader = FileReader(stream, request.wanted, request.settings.timeout)
        self._position: tuple[int, int] | None = None
        self._open_buffer: ShuffleBuffer | None = None
        self._remote_files: Iterator[Any] | None = None

    @property
    def _buffer(self) -> ShuffleBuffer:
        if self._open_buffer is None:
            learner = self.learner
            self._open_buffer = ShuffleBuffer(self._reader, self._decode, learner.rank, learner.count, self._position)
        return self._open_buffer

    def _decode(self, place: int) -> Decoded:
        learner = self.learner
        if learner.fetchers is None:
            learner.heartbeat()
            return self._reader.decode(place, learner.count)
        if self._remote_files is None:
            places = range(place, sys.maxsize, learner.count)
            self._remote_files = learner.fetchers.chunks(self, places, shape=(), depth=1, stage=iter)
        table, fault, notes = next(self._remote_files)
        return Decoded(table and map_tree(np.asarray, table), fault, notes)

    def serve(self, position: int, rank: int, shape: Shape) -> Any:
        assert self.learner.fetchers is not None
        if position >= self._reader.end:  # learners ask ahead
            return None, None, []
        table, fault, notes = self._reader.decode(position, self.learner.count * self.learner.fetchers.count)
        return table and map_tree(torch.tensor, table), fault, notes

    def sample(self) -> Table | None:
        """The first buffer, unless there are statistics to fit and more files than the first groups hold."""
        first = self._buffer.peek()
        if first is None or "obs" not in first or len(self._stream.paths) <= self._stream.group * self.learner.count:
            return first
        settings = self.request.settings
        is_continuous = isinstance(first.get("action"), np.ndarray) and first["action"].dtype.kind == "f"
        if settings.normalize_obs or (is_continuous and settings.scale_actions is not False):
            return self._reader.sample(self.learner.rank, self.learner.count) or first
        return first

    def _next_table(self) -> Table:
        buffer = self._buffer
        self.epoch = min(buffer.position[0], self._reader.end - 1) // self._reader.epoch_length
        table = buffer.take(buffer.fill(self.batch_size)) if self._stream.epochs is None else self._fair_share()
        self._position = buffer.position
        return table

    def _rows_of_each_learner(self) -> list[int]:
        return self.learner.peers.counts(self._buffer.fill((self.batch_size + 1) * self.learner.count))

    def _fair_share(self) -> Table:
        """The next batch of a finite stream. A learner that has run out gets rows from the others."""
        rank, count = self.learner.rank, self.learner.count
        have = self._rows_of_each_learner()
        if sum(have) < count:
            raise DataError(f"The stream gives {sum(have)} rows, and each of {count} learners needs one.")
        sizes, moves, self.ended = handovers(have, self.batch_size)
        own = min(have[rank], sizes[rank])
        parts = [self._buffer.take(own)] if own else []
        for giver, taker, rows in moves:
            given = map_tree(torch.tensor, self._buffer.take(rows)) if giver == rank else None
            given = self.learner.peers.from_rank(giver, given)
            if taker == rank:
                parts.append(map_tree(np.asarray, given))
        self.drawn += sum(sizes) - sizes[rank] * count  # the last batches may differ by a row
        return joined(parts)

    def fingerprint(self) -> dict[str, str]:
        return self._reader.fingerprint()

    def state(self) -> dict[str, Any]:
        return {**super().state(), "position": self._position, "skipped": dict(self._stream.skipped)}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._position = state["position"]
        self._stream.skipped.update(state["skipped"])
        # Given more epochs, a stream that had ended goes on.
        self.ended = state["ended"] and self._stream.epochs is not None and not sum(self._rows_of_each_learner())

    def close(self) -> None:
        self._reader.close()
        self._open_buffer = self._remote_files = None
