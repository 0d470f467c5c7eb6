"""A pandas DataFrame with a step in each row."""

from collections.abc import Iterator
from typing import Any

from ding_ext.cells.arrays import array_of, columns_of
from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats.readers import arrow
from ding_ext.data.formats.readers.base import Options
from ding_ext.errors import DataError

NAME = "DataFrame"


def read(frame: Any, options: Options) -> Iterator[Piece]:
    if frame.columns.has_duplicates:
        raise DataError(f"It has several columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
    return arrow.pieces([{name: array_of(each) for name, each in columns_of(frame).items()}], options)
