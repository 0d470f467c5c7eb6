"""JSON Lines of one's own: an object for each step, or for each episode."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from ding_ext.cells.arrays import array_of
from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats.readers import arrow, nested
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.block import FLAG_ROLES
from ding_ext.data.formats.readers.plan import Plan
from ding_ext.data.formats.readers.records import are_steps, as_episode, json_records, starts_like_json
from ding_ext.data.formats.sniff import text_of
from ding_ext.errors import DataError
from ding_ext.limits import SPARSE_KEYS
from ding_ext.spec.labels import tidy

_RECORDS_A_BLOCK = 2048
#: With the number of its line.
Record = tuple[int, dict[str, Any]]


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    return pieces_of(steps_in(json_records(source)), options)


def pieces_of(records: Iterator[Record], options: Options, further: bool = True) -> Iterator[Piece]:
    first_spelling: dict[str, str] = {}
    spelled = cache(lambda key: first_spelling.setdefault(tidy(key), key))
    first_row = widest = 0
    while block := [
        (line, {spelled(key): value for key, value in each.items()}) for line, each in islice(records, _RECORDS_A_BLOCK)
    ]:
        widest = max(widest, *(len(record) for _, record in block))
        SPARSE_KEYS.check(len(first_spelling) - widest, "Its lines differ by more than {} keys, so it is no table.")
        columns = _Columns(block)
        plan = nested.plan_for_block(list(first_spelling.values()), columns, len(block), options, sparse=True)
        plan = plan if further else replace(plan, further=[])
        if any(_is_episode(record, plan) for _, record in block):
            yield from (as_episode(_episode(line, record, plan, options)) for line, record in block)
        else:
            own = [name for name in plan.used if name not in columns]
            columns.update({name: array_of(_cells(name, block, plan)) for name in own})
            yield arrow.piece(plan, columns, options, first_row, untyped=True)
            first_row += len(block)


class _Columns(dict[str, pa.Array]):
    """A key's values become a column when it is first asked for."""

    def __init__(self, block: list[Record]) -> None:
        self._block = block

    def __missing__(self, name: str) -> pa.Array:
        return self.setdefault(name, array_of([record.get(name) for _, record in self._block]))


def steps_in(records: Iterator[Record]) -> Iterator[Record]:
    """RLDS nests an episode's steps in its record, and pandas writes a whole table as one."""
    for number, (line, record) in enumerate(records):
        steps = record.get("steps")
        if isinstance(steps, list) and all(isinstance(step, dict) for step in steps):
            yield from ((line, {"episode": number, **step}) for step in steps)
        elif not number and (rows := _rows_of_a_frame(record)):
            yield from ((line, row) for row in rows)
        else:
            yield line, record


def _rows_of_a_frame(record: dict[str, Any]) -> list[dict[str, Any]]:
    """From DataFrame.to_json, whose `orient` is table, split, index or columns."""
    if record.keys() == {"schema", "data"}:
        return list(record["data"])
    if record.keys() - {"index"} == {"columns", "data"}:
        return [dict(zip(record["columns"], row, strict=True)) for row in record["data"]]
    if not record or not all(isinstance(each, dict) for each in record.values()):
        return []
    if all(map(str.isdecimal, record)):
        return list(record.values())
    index = next(iter(record.values()))
    if all(map(str.isdecimal, index)) and all(each.keys() == index.keys() for each in record.values()):
        return [{name: cells[row] for name, cells in record.items()} for row in index]
    return []


def _is_episode(record: dict[str, Any], plan: Plan) -> bool:
    if plan.payoff is not None:
        return isinstance(rewards := record.get(plan.payoff), list) and len(rewards) > 1
    obs, actions = (record.get(next(iter(plan.names(role)), "")) for role in ("obs", "action"))
    return (
        isinstance(obs, list) and isinstance(actions, list) and are_steps(np.ndim(obs[:1]) > 1, len(obs), len(actions))
    )


def _cells(name: str, block: list[Record], plan: Plan) -> list[Any]:
    if name in (plan.sources.get(role) for role in FLAG_ROLES):
        return [record.get(name, False) for _, record in block]  # some loggers write a flag only when it is set
    # Others leave out what is null: a missing reading, or all but the observation of an episode's last line.
    features = [] if isinstance(plan.sources.get("obs"), str) else [*plan.names("obs"), *plan.names("next_obs")]
    optional = name in (*features, *plan.names("step"), *plan.names("discount"))
    acted = [(line, record) for line, record in block if plan.names("action")[0] in record]
    if not optional and (lacking := [line for line, record in acted if name not in record]):
        raise DataError(f"Line {lacking[0]} has no {name}.")
    return [record.get(name) for _, record in block]


def _episode(line: int, record: dict[str, Any], plan: Plan, options: Options) -> Piece:
    values = {name: _cells(name, [(line, record)], plan)[0] for name in plan.used}
    steps = len(values[plan.payoff or plan.names("action")[0]])
    for name, value in values.items():
        if isinstance(value, bool):  # how the episode ended
            values[name] = [False] * (steps - 1) + [value]
    # The line is the episode, so that an id or any other single value has nothing to add.
    columns = {name: array_of(value) for name, value in values.items() if isinstance(value, list)}
    kept = {role: names for role, names in plan.sources.items() if isinstance(names, list) or names in columns}
    return arrow.piece(Plan(kept, [], tentative=plan.tentative), columns, options, 0, untyped=True)


READER = Reader("JSON Lines table", lambda source: starts_like_json(text_of(source.head)), read, untyped=True)
