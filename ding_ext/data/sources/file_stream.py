"""The stream that users describe, and the reading and shuffling of its files. Nothing here imports torch.

A stream's files form one sequence, pass after pass, each pass in a new order. A `place` is an index into it.
"""

from __future__ import annotations

import math
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import closing
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ding_ext.data.dataset.views import ViewSpec
from ding_ext.data.formats.paths import Paths, absolute, stored_size
from ding_ext.data.order import derived_seed, permutation
from ding_ext.data.sources.decoding import Decoded, Decoder, FileTask, Workers
from ding_ext.data.table import Table, as_given, bytes_in, joined, layout, require_same_layout, rows_in, taken
from ding_ext.deadline import Deadline, slices
from ding_ext.errors import DataError, RunError, SettingError, warn
from ding_ext.settings import whole_number
from ding_ext.tree import map_tree, slice_rows

#: Scaling is fitted on about this much, from this many files.
_SAMPLE_BYTES, _SAMPLE_FILES = 8 << 20, 32
_MOST_WARNINGS = 5
_file_order = lru_cache(4)(permutation)


@dataclass(eq=False)
class FileStream:
    """Logs too many to load: a list of files, a folder or a glob, on this machine or at an address.

    `read(path)` runs in one of `workers` processes, and returns a mapping of equally long arrays, an
    `OfflineDataset` or a list of rows; by default it is `load_dataset`. With no workers it runs in this process.
    For an address, `path` is a temporary copy of the same name.
    `make_transform()` is called once in each worker, and returns a function from a file's columns to new ones. With
    `read_augmented`, an epoch is two passes, the augmented one last unless `augmented_first`.

    Files are shuffled for each pass, and their rows `group` files at a time, of which the share `held_back` waits to
    mix with the next group. It ends after `epochs`, or with None never. Up to `skip_bad_files` files that cannot be
    read are left out and listed in `skipped`; one more is an error.

    If `load_dataset` reads the files, and episodes run across them, they are first regrouped into whole episodes.
    With `independent`, each file is a log by itself.
    """

    files: Paths
    read: Callable[[Path], Any] | None = None
    _: KW_ONLY
    seed: int = 0
    epochs: int | None = None
    group: int = 8
    held_back: float = 0.25
    workers: int = 2
    make_transform: Callable[[], Callable[[Any], Any]] | None = None
    read_augmented: Callable[[Path], Any] | None = None
    augmented_first: bool = False
    skip_bad_files: int = 0
    independent: bool = False

    def __post_init__(self) -> None:
        from ding_ext.data.formats.files import places_of_logs

        functions = dict(read=self.read, make_transform=self.make_transform, read_augmented=self.read_augmented)
        for name, given in functions.items():
            if given is not None and not callable(given):
                raise SettingError(f"{name} must be a function, not a {type(given).__name__}.")
        if not 0 <= self.held_back < 1:
            raise SettingError(f"held_back must be at least 0 and below 1, not {self.held_back!r}.")
        self.paths = places_of_logs(self.files)
        if not self.paths:
            raise DataError(f"There are no files to stream in {', '.join(absolute(self.files)) or 'an empty list'}.")
        self.epochs = None if self.epochs is None else whole_number("epochs", self.epochs)
        self.seed = whole_number("seed", self.seed, least=0)
        self.group = whole_number("group", self.group)
        self.workers = whole_number("workers", self.workers, least=0)
        self.skip_bad_files = whole_number("skip_bad_files", self.skip_bad_files, least=0)
        #: Why each file was left out, of those that this process has come to.
        self.skipped: dict[str, str] = {}
        if not self.independent and self.read_augmented is None and (reading := self.reading) is not None:
            from ding_ext.data.formats.shards import regrouped

            if shards := regrouped(self.paths, reading):
                self.paths, self.read = shards, None

    @property
    def reading(self) -> dict[str, Any] | None:
        """The arguments with which `load_dataset` reads the files. None if the user's own function does."""
        from ding_ext.data.formats.load import load_dataset

        read = self.read if isinstance(self.read, partial) else partial(self.read or load_dataset)
        return dict(read.keywords) if read.func is load_dataset else None

    def __repr__(self) -> str:
        return f"FileStream({len(self.paths):,} files)"

    def __iter__(self) -> Iterator[Any]:
        """The shuffled rows from the start, a buffer at a time."""
        with closing(FileReader(self)) as reader:
            yield from map(as_given, reader.tables())


class FileReader:
    """Decodes a stream's files ahead of their use, and hands them over in the order asked for."""

    def __init__(self, stream: FileStream, wanted: ViewSpec | None = None, timeout: float | None = None) -> None:
        self.stream = stream
        self.timeout = timeout
        #: For each pass of an epoch, whether it is the augmented one.
        self._passes = [stream.augmented_first, not stream.augmented_first] if stream.read_augmented else [False]
        self.epoch_length = len(self._passes) * len(stream.paths)
        #: The place after the last.
        self.end = sys.maxsize if stream.epochs is None else stream.epochs * self.epoch_length
        self._decoder = Decoder(stream.read, stream.read_augmented, stream.make_transform, wanted)
        self._workers: Workers | None = None
        self._ahead: dict[int, Callable[[], Decoded]] = {}

    def task(self, place: int) -> FileTask:
        stream = self.stream
        pass_number, index = divmod(place, len(stream.paths))
        path = stream.paths[_file_order(len(stream.paths), stream.seed, "files", pass_number)[index]]
        return FileTask(path, self._passes[pass_number % len(self._passes)], derived_seed(stream.seed, place, 1))

    def decode(self, place: int, stride: int = 1) -> Decoded:
        """Workers meanwhile decode the next group: `place + stride`, `place + 2 * stride` and so on."""
        depth = max(self.stream.group, self.stream.workers) + 1
        for coming in range(place, min(place + stride * depth, self.end), stride):
            if coming not in self._ahead:
                self._ahead[coming] = self._start(self.task(coming))
        return self._ahead.pop(place)()

    def tables(self, size: int | None = None) -> Iterator[Table]:
        """All rows from the start, in batches of `size` or else a buffer at a time."""
        buffer = ShuffleBuffer(self, self.decode)
        if not buffer.fill(1):
            raise DataError("The stream's files give no rows.")
        while size is None and buffer.fill(1):
            yield buffer.take(buffer.ready)
        while size is not None and (count := buffer.fill(size + 2)):
            yield buffer.take(size if count == size + 2 else count)  # no last batch of one row

    def sample(self, rank: int, learners: int) -> Table | None:
        """The same fraction of each of some files. They are this learner's share of files spread over the list."""
        paths = self.stream.paths
        indices = np.unique(np.linspace(0, len(paths) - 1, _SAMPLE_FILES).round().astype(int))[rank::learners]
        tasks = [FileTask(paths[index], False, derived_seed(self.stream.seed, index, 2)) for index in indices.tolist()]
        tables: list[Table] = []
        fraction = 1.0
        for task, table in self._decode_all(tasks):
            if table is None or not rows_in(table) or (tables and layout(table) != layout(tables[0])):
                continue  # the stream reports it when its turn comes
            allowed = _SAMPLE_BYTES / len(tasks)
            if (size := fraction * bytes_in(table)) > 2 * allowed:  # a file far larger than those before it
                fraction *= allowed / size
                tables = [slice_rows(each, slice(math.ceil(allowed / size * rows_in(each)))) for each in tables]
            rows = permutation(rows_in(table), task.seed, "sample")[: math.ceil(fraction * rows_in(table))]
            tables.append(taken(table, rows))
        return joined(tables) if tables else None

    def fingerprint(self) -> dict[str, str]:
        """Of the files' names and sizes: a stream cannot afford to read their content."""
        stream = self.stream
        listing = repr([(path.name, stored_size(path)) for path in stream.paths])
        order = {"seed": stream.seed, "group": stream.group, "held_back": stream.held_back, "passes": self._passes}
        files = f"{len(stream.paths)} #{zlib.crc32(listing.encode(errors='replace')):08x}"
        return {"files": files, **{name: str(value) for name, value in order.items()}}

    def _decode_all(self, tasks: list[FileTask]) -> Iterator[tuple[FileTask, Table | None]]:
        """No more files are in memory at once than there are workers."""
        at_once = max(self.stream.workers, 1)
        for first in range(0, len(tasks), at_once):
            pending = [(task, self._start(task)) for task in tasks[first : first + at_once]]
            yield from ((task, result().table) for task, result in pending)

    def _start(self, task: FileTask) -> Callable[[], Decoded]:
        """Return a function that gives the result. With no workers, the file is read only when that is called."""
        if not self.stream.workers:
            return partial(self._decode_here, task)
        self._workers = self._workers or Workers(self._decoder, self.stream.workers)
        return partial(_wait, self._workers.submit(task), task, self.timeout)

    def _decode_here(self, task: FileTask) -> Decoded:
        with closing(Deadline(self.timeout, f"Reading {task.path} has gone on")) as deadline:
            return deadline(self._decoder, task, in_worker=False)

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
        self._workers = None
        self._ahead = {}


def _wait(future: futures.Future[Decoded], task: FileTask, timeout: float | None) -> Decoded:
    if not any(futures.wait([future], wait).done for wait in slices(timeout)):
        raise RunError(f"Reading {task.path} takes over {timeout:g} s. If that is right, raise offline.timeout.")
    return future.result()


class ShuffleBuffer:
    """One learner's rows, from places `rank, rank + learners, ...`, shuffled a group of files at a time.

    Rows that are held back come from the newest group alone, and all go out with the next. A buffer is therefore a
    function of two groups and the seed, and resuming reads no more than those.
    """

    def __init__(
        self,
        reader: FileReader,
        decode: Callable[[int], Decoded],
        rank: int = 0,
        learners: int = 1,
        position: tuple[int, int] | None = None,
    ) -> None:
        self._reader = reader
        self._stream = reader.stream
        self._decode = decode
        self._stride = learners
        self._next_place, self._used = position or (rank, 0)
        #: Shuffled rows, each after the place of its group's first file.
        self._buffers: deque[tuple[int, Table]] = deque()
        self._held_back: Table | None = None
        #: The layout of the first file that had rows, and its path.
        self._first: tuple[dict[str, str], str] | None = None
        self._warned: set[str] = set()
        self._empty_in_a_row = 0
        #: The rows that are shuffled and not yet taken.
        self.ready = -self._used
        begins_pass = self._next_place % len(self._stream.paths) < learners
        if not begins_pass and self._next_place < reader.end:  # the group before has held rows back
            self._next_place -= learners * self._stream.group
            self._shuffle_group()

    @property
    def position(self) -> tuple[int, int]:
        """The place of the group in use, and the rows taken of its buffer."""
        return self._buffers[0][0] if self._buffers else self._next_place, self._used

    def fill(self, rows: int) -> int:
        """Read until that many rows are ready, and say how many of them are; fewer only at the stream's end."""
        while self.ready < rows and self._next_place < self._reader.end:
            place = self._next_place
            if (buffer := self._shuffle_group()) is not None:
                self._buffers.append((place, buffer))
                self.ready += rows_in(buffer)
        return min(self.ready, rows)

    def peek(self) -> Table | None:
        return self._buffers[0][1] if self.fill(1) else None

    def take(self, rows: int) -> Table:
        self.ready -= rows
        parts = []
        while rows:
            buffer = self._buffers[0][1]
            size = rows_in(buffer)
            count = min(rows, size - self._used)
            parts.append(slice_rows(buffer, slice(self._used, self._used + count)))
            self._used += count
            rows -= count
            if self._used == size:
                self._buffers.popleft()
                self._used = 0
        return joined(parts)

    def _shuffle_group(self) -> Table | None:
        """Each row is copied once, straight to its shuffled slot. The slots after `going` are held back."""
        stream, first = self._stream, self._next_place
        pass_end = (first // len(stream.paths) + 1) * len(stream.paths)
        places = range(first, pass_end, self._stride)[: stream.group]
        fresh = [table for place in places if (table := self._checked_table(place)) is not None]
        self._next_place = places[-1] + self._stride
        tables = fresh if self._held_back is None else [self._held_back, *fresh]
        if not tables:
            return None
        total = sum(map(rows_in, tables))
        new = sum(map(rows_in, fresh))
        going = total - (int(stream.held_back * new) if self._next_place < pass_end else 0)
        seed = derived_seed(stream.seed, first)
        old_slots, spare_slots = np.split(permutation(going, seed, "out"), [total - new])
        new_slots = np.concatenate([np.arange(going, total), spare_slots])[permutation(new, seed, "held")]
        slots = np.split(np.concatenate([old_slots, new_slots]), np.cumsum([rows_in(table) for table in tables[:-1]]))
        shuffled = map_tree(lambda *parts: _scatter(parts, slots, total), *tables)
        self._held_back = slice_rows(shuffled, slice(going, None)) if going < total else None
        return slice_rows(shuffled, slice(going))

    def _checked_table(self, place: int) -> Table | None:
        table, fault, notes = self._decode(place)
        path = str(self._reader.task(place).path)
        for note in notes:
            if note not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(note)
                warn(f"{path}: {note}")
        if fault is not None and path not in self._stream.skipped:
            self._skip(path, fault)
        if table is None or not rows_in(table):
            self._empty_in_a_row += 1
            if self._empty_in_a_row >= max(2 * len(self._stream.paths), 64):
                raise DataError("The stream's files give no rows.")
            return None
        self._empty_in_a_row = 0
        self._first = self._first or (layout(table), path)
        try:
            require_same_layout(self._first[0], layout(table), self._first[1], path)
        except DataError as error:
            raise DataError(f"{error} All files of a stream must give the same columns.") from None
        return table

    def _skip(self, path: str, fault: str) -> None:
        skipped, most = self._stream.skipped, self._stream.skip_bad_files
        message = fault if path in fault else f"{path}: {fault}"
        if len(skipped) >= most:
            limit = f" That is one more bad file than the {most} that may be skipped." if most else ""
            raise DataError(message + limit)
        skipped[path] = fault
        warn(f"Skipping bad file {len(skipped)}. {message}")


def _scatter(parts: tuple[np.ndarray, ...], slots: list[np.ndarray], rows: int) -> np.ndarray:
    def as_items(values: np.ndarray) -> np.ndarray:
        """numpy moves one opaque item several times as fast as a row of numbers."""
        flat = np.ascontiguousarray(values).reshape(len(values), -1)
        return flat.view(f"V{flat[0].nbytes}")[:, 0]

    shuffled = np.empty((rows, *parts[0].shape[1:]), parts[0].dtype)
    if shuffled.size:
        for part, own in zip(parts, slots, strict=True):
            as_items(shuffled)[own] = as_items(part)
    return shuffled
