"""A pandas DataFrame with a step in each row."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats.readers import arrow
from ding_ext.data.formats.readers.base import Options
from ding_ext.data.formats.readers.names import plan_for

NAME = "DataFrame"


def is_frame(data: object) -> bool:
    return any(kind.__name__ == NAME and kind.__module__.startswith("pandas") for kind in type(data).__mro__)


def columns_of(frame: Any) -> dict[str, Any]:
    """An index with a name, such as a timestamp, counts as a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return {str(name): values for name, values in (frame.reset_index(named) if named else frame).items()}


def read(frame: Any, options: Options) -> Iterator[Piece]:
    plan = plan_for(
        [str(name) for name in (*frame.columns, *(set(frame.index.names) - {None, *frame.columns}))], options
    )
    yield arrow.piece(plan, {name: arrow.array_of(each) for name, each in columns_of(frame).items()}, options, 0)
