"""A pandas DataFrame with a step in each row."""

from collections.abc import Iterator
from typing import Any

from ding_ext.cells.arrays import array_of, columns_of
from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats.readers import arrow
from ding_ext.data.formats.readers.base import Options
from ding_ext.data.formats.readers.names import plan_for

NAME = "DataFrame"


def read(frame: Any, options: Options) -> Iterator[Piece]:
    plan = plan_for(
        [str(name) for name in (*frame.columns, *(set(frame.index.names) - {None, *frame.columns}))], options
    )
    yield arrow.piece(plan, {name: array_of(each) for name, each in columns_of(frame).items()}, options, 0)
