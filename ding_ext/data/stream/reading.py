"""Decodes the files of a stream ahead of their use, and hands them over in the order asked for."""

from __future__ import annotations

import math
from concurrent import futures
from contextlib import closing

import numpy as np

from ding_ext.data.dataset.views import ViewSpec
from ding_ext.data.order import derived_seed, permutation
from ding_ext.data.stream.decoding import Decoded, Decoder, FileTask
from ding_ext.data.stream.sequence import FileSequence
from ding_ext.data.stream.workers import Workers
from ding_ext.data.table import Table, joined, layout, rows_in, taken
from ding_ext.deadline import Deadline, slices
from ding_ext.errors import RunError
from ding_ext.tree import leaves, slice_rows

#: Scaling is fitted on about this much, from this many files.
_SAMPLE_BYTES, _SAMPLE_FILES = 8 << 20, 32


class Reading:
    """Files are known by their place in the stream's one sequence."""

    def __init__(self, stream: FileSequence, wanted: ViewSpec | None = None, timeout: float | None = None) -> None:
        self._stream, self._timeout = stream, timeout
        self._decoder = Decoder(stream._read, stream._read_augmented, stream._make_transform, wanted)
        self._workers: Workers | None = None
        self._ahead: dict[int, futures.Future[Decoded]] = {}

    def __call__(self, place: int, stride: int) -> Decoded:
        """The caller is expected to ask for `place + stride` next."""
        stream = self._stream
        if not stream._workers:
            return self._here(stream._task(place))
        # A whole group is decoded while the one before it is used.
        for coming in range(place, place + stride * (max(stream._group, stream._workers) + 1), stride):
            if coming not in self._ahead and coming < stream._end:
                self._ahead[coming] = self._submit(stream._task(coming))
        return self._awaited(self._ahead.pop(place), stream._task(place))

    def sample(self, rank: int, learners: int) -> Table | None:
        """Rows from this learner's share of files that are spread over the whole list, a like part of each."""
        stream, files, tables = self._stream, self._stream._files, list[Table]()
        places = np.unique(np.linspace(0, len(files) - 1, _SAMPLE_FILES).round().astype(int))[rank::learners]
        tasks = [FileTask(files[place], False, derived_seed(stream._seed, place, 2)) for place in places.tolist()]
        share, at_once = 1.0, max(stream._workers, 1)
        for group in (tasks[start : start + at_once] for start in range(0, len(tasks), at_once)):
            pending = [self._submit(task) if stream._workers else None for task in group]
            for task, future in zip(group, pending, strict=True):
                table = (self._here(task) if future is None else self._awaited(future, task)).table
                if table is None or not rows_in(table) or (tables and layout(table) != layout(tables[0])):
                    continue  # the stream reports it when its turn comes
                size = share * sum(each.nbytes for each in leaves(table).values())
                if size > (room := 2 * _SAMPLE_BYTES / len(tasks)):  # a file far larger than those before it
                    share *= room / 2 / size
                    tables = [slice_rows(each, slice(math.ceil(room / 2 / size * rows_in(each)))) for each in tables]
                rows = permutation(rows_in(table), task.seed, "sample")[: math.ceil(share * rows_in(table))]
                tables.append(taken(table, rows))
        return joined(tables) if tables else None

    def _here(self, task: FileTask) -> Decoded:
        deadline = Deadline(self._timeout, f"Reading {task.path} has gone on")
        with closing(deadline):
            return deadline(self._decoder, task, alone=False)

    def _submit(self, task: FileTask) -> futures.Future[Decoded]:
        self._workers = self._workers or Workers(self._decoder, self._stream._workers)
        return self._workers.submit(task)

    def _awaited(self, future: futures.Future[Decoded], task: FileTask) -> Decoded:
        if not any(futures.wait([future], wait).done for wait in slices(self._timeout)):
            raise RunError(
                f"Reading {task.path} takes over {self._timeout:g} s. If that is right, raise offline.timeout."
            )
        return future.result()

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
        self._workers, self._ahead = None, {}
