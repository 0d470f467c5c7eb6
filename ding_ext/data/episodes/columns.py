"""A column answers one question: the values at these rows, as a new tensor."""

from __future__ import annotations

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from ding_ext.spec import images
from ding_ext.upload import send

BLOCK_BYTES = 8 << 20


def blocks(count: int, row_bytes: int) -> Iterator[slice]:
    """Cut `count` rows into slices, so that a pass over them holds little memory."""
    step = max(1, BLOCK_BYTES // max(row_bytes, 64))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


class Column(ABC):
    shape: tuple[int, ...]
    dtype: np.dtype
    #: The bytes that this column keeps itself; one that is worked out from another keeps few or none.
    nbytes: int
    #: Whether taking rows reads files.
    on_disk = False

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @abstractmethod
    def take(self, rows: np.ndarray) -> torch.Tensor:
        """The values at `rows`, which may have any shape and must be in range."""

    def span(self, rows: slice) -> np.ndarray:
        """Neighbouring rows, for reading only."""
        return self.take(np.arange(*rows.indices(len(self)))).numpy()

    def to(self, device: torch.device, moved: dict[int, Column]) -> Column:
        """This column on a device. `moved` remembers earlier answers, so that shared values are copied once."""
        if id(self) not in moved:
            moved[id(self)] = self._to(device, moved)
        return moved[id(self)]

    def _to(self, device: torch.device, moved: dict[int, Column]) -> Column:
        return OnDevice(self, device)

    def shrunk(self, factor: int) -> Column:
        """A column of pictures as training reads it, with their sides divided by that."""
        return self if factor == 1 else _Shrunk(self, factor)

    def checksum(self) -> int:
        value = 0
        for rows in blocks(len(self), self.row_bytes):
            value = zlib.crc32(np.ascontiguousarray(self.span(rows)).data, value)
        return value


class Stored(Column):
    """A contiguous array, in memory or mapped."""

    def __init__(self, array: np.ndarray, checksum: int | None = None) -> None:
        self.array = array
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes
        self._checksum = checksum

    def take(self, rows: np.ndarray) -> torch.Tensor:
        # numpy copies whole rows, at about twice the speed of index_select, and starts no threads.
        return torch.from_numpy(self.array.take(rows, axis=0))

    def span(self, rows: slice) -> np.ndarray:
        return self.array[rows]

    def checksum(self) -> int:
        if self._checksum is None:  # kept, as both parts of a split ask for it
            self._checksum = super().checksum()
        return self._checksum


class _Window(Column):
    """Raw rows in a file that are mapped only while they are read."""

    def __init__(self, path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._path, self._offset, self.shape, self.dtype = path, offset, shape, dtype
        self.nbytes = len(self) * self.row_bytes

    def take(self, rows: np.ndarray) -> torch.Tensor:
        return Stored(np.asarray(np.memmap(self._path, self.dtype, "r", self._offset, self.shape))).take(rows)


def spooled(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> Column:
    """A file of raw rows, of which no more than a window is ever in memory, however scattered the rows asked for."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    windows = blocks(shape[0], row_bytes // 4)
    return Chained(
        [_Window(path, rows.start * row_bytes, (rows.stop - rows.start, *shape[1:]), dtype) for rows in windows]
    )


class OnDevice(Column):
    def __init__(self, column: Column, device: torch.device) -> None:
        self.shape, self.dtype, self.nbytes = column.shape, column.dtype, len(column) * column.row_bytes
        self._values = column.take(np.zeros(1, np.int64)).new_empty(column.shape, device=device)
        for rows in blocks(len(column), column.row_bytes):
            self._values[rows] = column.take(np.arange(rows.start, rows.stop))

    def take(self, rows: np.ndarray) -> torch.Tensor:
        index = send(torch.as_tensor(rows.reshape(-1)), self._values.device)
        return self._values.index_select(0, index).view(rows.shape + self.shape[1:])


class Reordered(Column):
    def __init__(self, column: Column, order: np.ndarray) -> None:
        self._column, self._order = column, order
        self.shape, self.dtype, self.nbytes = (len(order), *column.shape[1:]), column.dtype, column.nbytes

    def take(self, rows: np.ndarray) -> torch.Tensor:
        return self._column.take(self._order[rows])


class Mapped(Column):
    """Another column through a function of a block of its rows, which the function may change."""

    def __init__(self, column: Column, function: Callable[[np.ndarray], np.ndarray]) -> None:
        self._column, self._function = column, function
        first = function(column.take(np.zeros(1, np.int64)).numpy())
        self.shape, self.dtype, self.nbytes = (len(column), *first.shape[1:]), first.dtype, column.nbytes

    def take(self, rows: np.ndarray) -> torch.Tensor:
        values = np.ascontiguousarray(self._function(self._column.take(rows.reshape(-1)).numpy()))
        return torch.from_numpy(values.reshape(rows.shape + self.shape[1:]))


class _Shrunk(Mapped):
    def __init__(self, column: Column, factor: int) -> None:
        super().__init__(column, lambda pictures: images.shrunk(pictures, factor))

    def checksum(self) -> int:
        return self._column.checksum()


class Following(Column):
    """Next observations, without storing them twice.

    Inside an episode it is the following row of `obs`. At an episode's last row it is that episode's row of
    `final`; with no `final` it is the row itself, which only a terminal transition ever reads.
    """

    def __init__(self, obs: Column, final: Column | None, starts: np.ndarray) -> None:
        self._obs, self._final, self._starts = obs, final, starts
        self._is_last = np.zeros(len(obs), bool)
        self._is_last[starts[1:] - 1] = True
        self.shape, self.dtype, self.nbytes = obs.shape, obs.dtype, 0 if final is None else final.nbytes

    def take(self, rows: np.ndarray) -> torch.Tensor:
        last = self._is_last[rows]
        values = self._obs.take(rows + ~last)
        if self._final is not None and last.any():
            places = tuple(send(torch.from_numpy(axis), values.device) for axis in last.nonzero())
            values[places] = self._final.take(self._starts.searchsorted(rows[last], "right") - 1)
        return values

    def _to(self, device: torch.device, moved: dict[int, Column]) -> Column:
        final = None if self._final is None else self._final.to(device, moved)
        return Following(self._obs.to(device, moved), final, self._starts)

    def shrunk(self, factor: int) -> Column:
        return Following(self._obs.shrunk(factor), self._final and self._final.shrunk(factor), self._starts)

    def checksum(self) -> int:
        return 0 if self._final is None else self._final.checksum()


class Chained(Column):
    """Columns end to end, each left where it is."""

    def __init__(self, parts: Sequence[Column]) -> None:
        self._parts = parts
        self._offsets = np.cumsum([0, *map(len, parts)])
        self.shape, self.dtype = (int(self._offsets[-1]), *parts[0].shape[1:]), parts[0].dtype
        self.nbytes, self.on_disk = sum(part.nbytes for part in parts), any(part.on_disk for part in parts)

    def take(self, rows: np.ndarray) -> torch.Tensor:
        flat = rows.reshape(-1)
        owners = self._offsets.searchsorted(flat, "right") - 1
        if len(flat) and (owners == owners[0]).all():
            return self._parts[owners[0]].take(rows - self._offsets[owners[0]])
        values = self._parts[0].take(flat[:0]).new_empty((len(flat), *self.shape[1:]))
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            values[torch.from_numpy(places)] = self._parts[owner].take(flat[places] - self._offsets[owner])
        return values.view(rows.shape + self.shape[1:])

    def _to(self, device: torch.device, moved: dict[int, Column]) -> Column:
        return Chained([part.to(device, moved) for part in self._parts])

    def shrunk(self, factor: int) -> Column:
        return Chained([part.shrunk(factor) for part in self._parts])

    def checksum(self) -> int:
        return zlib.crc32(np.array([part.checksum() for part in self._parts]).data)
