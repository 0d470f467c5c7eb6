"""JSON records, one a line or spread over several, and records that are whole episodes."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ding_ext.data.episodes.pieces import END, EPISODE, Piece, rows_of_actions, whole_episode
from ding_ext.data.formats.readers.base import LogFile
from ding_ext.data.formats.readers.text import open_text
from ding_ext.errors import DataError

_BETWEEN = re.compile(r"(?:[\s,\ufeff\x1a\x1e]+|(?:#|//|```)[^\n]*)*")


def starts_like_json(text: str) -> bool:
    return re.match(r'\[?\s*\{\s*("|\})|\[\s*\]', text[_skip(text, 0) :]) is not None


def json_records(
    source: LogFile, stand_in: Callable[[DataError], dict[str, Any]] | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with the number of its line. A list of objects gives each of them.

    `stand_in` gives the record for a line that is not JSON, which otherwise raises.
    """
    has_records = False
    with open_text(source) as file:
        for number, line in enumerate(file, 1):
            try:
                values = list(_values(line, number))
            except DataError as error:
                if stand_in is not None and has_records:
                    yield number, stand_in(error)
                    continue
                if not re.fullmatch(r"\s*(\[|\{|\[\s*\{.*|\{.*[\[{,])\s*", line.lstrip("\ufeff")):
                    raise
                values = list(_values(line + file.read(), number))  # an indented document, which is read whole
            has_records |= bool(values)
            for place, value in values:
                for record in value if isinstance(value, list) else [value]:
                    if not isinstance(record, dict):
                        raise DataError(f"Line {place} holds {record!r:.40} where an object should be.")
                    yield place, record


def _skip(text: str, start: int) -> int:
    match = _BETWEEN.match(text, start)
    return match.end() if match else start


def _values(text: str, line: int) -> Iterator[tuple[int, Any]]:
    first, position = line, 0
    while (start := _skip(text, position)) < len(text):
        line += text.count("\n", position, start)
        try:
            value, position = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = first + text.count("\n", 0, min(error.pos, len(text.rstrip())))
            raise DataError(f"Line {place} is not valid JSON ({error.msg}). The file may be cut off.") from None
        except RecursionError:
            raise DataError(f"Line {line} nests too deep.") from None
        yield line, value
        line += text.count("\n", start, position)


_DECODER = json.JSONDecoder()


def are_steps(obs_nest: bool, observations: int, actions: int) -> bool:
    """With no rewards to go by: say whether a record's two lists are an episode's steps, and not one step's vectors."""
    return obs_nest and actions > 1 and observations - actions in (0, 1)


def as_episode(piece: Piece) -> Piece:
    """A piece that its file gives as one episode ends with its last row, flagged or not."""
    if EPISODE in piece or END in piece:
        return piece
    steps = rows_of_actions(piece)
    flags = {name: np.reshape(piece[name], -1) for name in ("terminated", "truncated") if name in piece}
    if any(len(each) == steps and each[:-1].any() for each in flags.values()):  # several episodes, or a goal's flags
        last = np.arange(steps) == steps - 1
        return {**piece, "truncated": last | (flags["truncated"] != 0) if "truncated" in flags else last}
    return whole_episode(piece, None)
