"""One learner's rows of a stream, shuffled a group of files at a time.

Rows that are held back come from the newest group alone, and all go out with the next. A buffer is therefore a
function of two groups and the seed, and resuming reads no more than those.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import numpy as np

from ding_ext.data.order import derived_seed, permutation
from ding_ext.data.stream.decoding import Decoded
from ding_ext.data.stream.sequence import FileSequence
from ding_ext.data.table import Table, joined, layout, require_same_layout, rows_in
from ding_ext.errors import DataError, warn
from ding_ext.tree import map_tree, slice_rows

_MOST_NOTES = 5


class Mixer:
    """The learner reads places `rank, rank + learners, ...`. `state` is a place and the rows used of its buffer."""

    def __init__(
        self,
        stream: FileSequence,
        decode: Callable[[int], Decoded],
        rank: int = 0,
        learners: int = 1,
        state: tuple[int, int] | None = None,
    ) -> None:
        self._stream, self._decode, self._stride = stream, decode, learners
        self._next, self._used = state or (rank, 0)
        self._buffers: deque[tuple[int, Table]] = deque()
        self._held: Table | None = None
        self._layout: tuple[dict[str, str], str] | None = None
        self._notes: set[str] = set()
        self._barren = 0
        #: Rows that are mixed and not yet taken.
        self.ready = -self._used
        if self._next % len(stream._files) >= learners and self._next < stream._end:  # not the first group of its pass
            self._next -= learners * stream._group
            self._mix()

    @property
    def state(self) -> tuple[int, int]:
        return self._buffers[0][0] if self._buffers else self._next, self._used

    def fill(self, rows: int) -> int:
        """How many of that many rows there are; fewer only at the stream's end."""
        while self.ready < rows and self._next < self._stream._end:
            place = self._next
            if (buffer := self._mix()) is not None:
                self._buffers.append((place, buffer))
                self.ready += rows_in(buffer)
        return min(self.ready, rows)

    def peek(self) -> Table | None:
        return self._buffers[0][1] if self.fill(1) else None

    def take(self, rows: int) -> Table:
        parts = []
        while rows:
            buffer = self._buffers[0][1]
            size = rows_in(buffer)
            count = min(rows, size - self._used)
            parts.append(slice_rows(buffer, slice(self._used, self._used + count)))
            self._used, self.ready, rows = self._used + count, self.ready - count, rows - count
            if self._used == size:
                self._buffers.popleft()
                self._used = 0
        return parts[0] if len(parts) == 1 else joined(parts)

    def _mix(self) -> Table | None:
        """Each row is copied once, straight to its shuffled place."""
        stream, first = self._stream, self._next
        pass_end = (first // len(stream._files) + 1) * len(stream._files)
        places = range(first, pass_end, self._stride)[: stream._group]
        fresh = [table for place in places if (table := self._table(place)) is not None]
        self._next = places[-1] + self._stride
        before, self._held = [] if self._held is None else [self._held], None
        old, new = sum(map(rows_in, before)), sum(map(rows_in, fresh))
        if not old + new:
            return None
        going = old + new - (int(stream._held_back * new) if self._next < pass_end else 0)
        seed = derived_seed(stream._seed, first)
        out = permutation(going, seed, "out")
        slots = np.concatenate([np.arange(going, old + new), out[old:]])[permutation(new, seed, "held")]
        tables, slots = [*before, *fresh], np.concatenate([out[:old], slots])
        targets = np.split(slots, np.cumsum([rows_in(table) for table in tables[:-1]]))
        mixed = map_tree(lambda *parts: _scattered(parts, targets, old + new), *tables)
        self._held = slice_rows(mixed, slice(going, None)) if going < old + new else None
        return slice_rows(mixed, slice(going))

    def _table(self, place: int) -> Table | None:
        stream, (table, fault, notes) = self._stream, self._decode(place)
        path = str(stream._task(place).path)
        for note in [note for note in notes if note not in self._notes][: max(_MOST_NOTES - len(self._notes), 0)]:
            self._notes.add(note)
            warn(f"{path}: {note}")
        table = table if table is not None and rows_in(table) else None
        if table is not None:
            self._layout = self._layout or (layout(table), path)
            try:
                require_same_layout(self._layout[0], layout(table), self._layout[1], path)
            except DataError as error:
                raise DataError(f"{error} All files of a stream must give the same columns.") from None
        if fault is not None:
            stream._skip(path, fault)
        self._barren = 0 if table is not None else self._barren + 1
        if self._barren >= max(2 * len(stream._files), 64):
            raise DataError("The stream's files give no rows.")
        return table


def _scattered(parts: tuple[np.ndarray, ...], targets: list[np.ndarray], rows: int) -> np.ndarray:
    def as_rows(values: np.ndarray) -> np.ndarray:
        """numpy moves one opaque item several times as fast as a row of numbers."""
        flat = np.ascontiguousarray(values).reshape(len(values), -1)
        return flat.view(f"V{flat[0].nbytes}")[:, 0]

    mixed = np.empty((rows, *parts[0].shape[1:]), parts[0].dtype)
    for part, target in zip(parts, targets, strict=True) if mixed.size else ():
        as_rows(mixed)[target] = as_rows(part)
    return mixed
