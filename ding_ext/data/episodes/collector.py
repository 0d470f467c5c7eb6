"""Gathers the pieces of one or more files into whole columns."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from ding_ext.cells.arrays import array_of
from ding_ext.data.episodes.columns import Column, Stored, blocks, spooled
from ding_ext.data.episodes.pieces import EPISODE, FLAGS, NO_ACTION, STEP, Piece, clean, parts_of, usual_actions
from ding_ext.data.episodes.rows import FILE, POSITION, TIME, Rows
from ding_ext.data.table import layout, require_same_layout
from ding_ext.errors import DataError
from ding_ext.spec.labels import listed
from ding_ext.spec.objective import Objective
from ding_ext.spec.spec import MOST_CHOICES, ActionSpace, Spec
from ding_ext.tree import Tree, leaves, map_named

_USUAL = ("obs", "action", "reward", "next_obs", "final_obs")


class Found(Protocol):
    """What a reader has found out about the features so far."""

    #: Those with missing values.
    gaps: set[str]
    #: Whether any needs float64, whatever its values.
    precise: bool


class Collector:
    """Keeps the columns in memory or, given a folder to spool to, in files there."""

    def __init__(self, notes: list[str], discrete: bool | None = None, spool: Path | None = None) -> None:
        self._notes, self._discrete, self._spool = notes, discrete, spool
        self._template: Piece = {}
        self._first_file = ""
        self._left_out: set[str] = set()
        #: A column's only part, or the bytes of all its parts. Those grow in place, so there are never two copies.
        self._parts: dict[str, np.ndarray | bytearray] = {}
        self._lengths: dict[str, int] = {}
        #: For each mark, its parts by their first rows. A piece may lack it.
        self._marks: dict[str, dict[int, np.ndarray]] = {}
        self._ids: dict[object, int] = {}
        #: The first file with no rewards.
        self._unrewarded = ""
        #: For each part of a nested action, its labels.
        self._labels: dict[str, set[int]] = {}
        self._has_rewards = False
        self._marks_time_limits = True
        self._file_rows: list[int] = []

    def add_file(self, name: str, pieces: Iterable[Mapping[str, Tree]], found: Found | None = None) -> int:
        """Return its rows. `found` changes as the reader yields the pieces."""
        rows, earlier = 0, self._lengths.get("action", 0)
        for raw in pieces:
            is_nested = isinstance(raw.get("action"), Mapping | tuple) and bool(leaves(raw["action"]))
            raw = {**raw, "action": self._side_by_side(raw["action"])} if is_nested else raw
            piece = clean(
                raw,
                rows,
                self._discrete and not is_nested,
                self._template,
                bool(found and found.gaps),
                bool(found and found.precise),
            )
            count = len(piece["action"])
            if not count:
                continue
            self._marks_time_limits &= "truncated" in piece
            self._has_rewards |= "reward" in piece
            if "reward" not in piece:
                piece["reward"], self._unrewarded = np.zeros(count, np.float32), self._unrewarded or name
            if self._template and (EPISODE in piece) != bool(self._ids):
                raise DataError(f"Only one of this file and {self._first_file} has episode ids.")
            if EPISODE in piece:
                piece[EPISODE] = self._numbered(piece[EPISODE], rows)
            for mark in piece.keys() & {*FLAGS, EPISODE, STEP, TIME, POSITION}:
                self._marks.setdefault(mark, {})[earlier + rows] = piece.pop(mark)
            self._append(name, piece)
            rows += count
        self._file_rows += [rows] if rows else []
        return rows

    def rows(self, untyped: bool = False) -> Rows:
        if not self._template:
            raise DataError("The log is empty: obs has no rows.")
        numbers = np.arange(len(self._file_rows), dtype=np.min_scalar_type(len(self._file_rows)))
        marks = {FILE: np.repeat(numbers, self._file_rows)}
        while self._marks:
            name, parts = self._marks.popitem()
            marks[name] = np.full(len(marks[FILE]), np.nan if name == STEP else 0, next(iter(parts.values())).dtype)
            for start, part in parts.items():
                marks[name][start : start + len(part)] = part
        if self._unrewarded and self._has_rewards:
            self._notes.append(f"{self._unrewarded} has no rewards, so the whole log counts as one with none.")
        labels = tuple(tuple(sorted(each)) for each in self._labels.values())
        action = ActionSpace(names=tuple(self._labels), labels=labels, by_name=bool(labels))
        return Rows(
            map_named(self._column, self._template),
            marks,
            self._marks_time_limits,
            list(self._ids),
            spec=Spec(action=action, objective=Objective(rewarded=not self._unrewarded)),
            spooled=self._spool is not None,
            untyped=(untyped or NO_ACTION in marks)
            and self._discrete is None
            and not labels,  # an empty cell makes floats too
        )

    def _side_by_side(self, action: Tree) -> np.ndarray:
        """The parts of a nested action. Those that are integers have labels."""
        columns = parts_of(action)
        self._labels = self._labels or {name: set() for name in columns}
        if columns.keys() != self._labels.keys():
            raise DataError(f"Some actions have the parts {listed([*self._labels])}, and others {listed([*columns])}.")
        for name, values in columns.items():
            if values.dtype.kind != "f" and self._discrete is not False:
                self._labels[name].update(np.unique(values).astype(np.int64).tolist())
            if len(self._labels[name]) > MOST_CHOICES:
                raise DataError(f"{name} has over {MOST_CHOICES:,} values. If they are amounts, pass --continuous.")
        return np.column_stack([columns[name].astype(np.float32) for name in self._labels])

    def _numbered(self, ids: np.ndarray, first_row: int) -> np.ndarray:
        """Episodes are numbered as they first appear."""
        if ids.dtype.kind == "f" and np.isnan(ids).any():
            raise DataError(f"Row {first_row + np.isnan(ids).argmax()} has no episode id.")
        encoded = array_of(ids).dictionary_encode(null_encoding="encode")
        numbers = [self._ids.setdefault(each, len(self._ids)) for each in encoded.dictionary.to_pylist()]
        return np.array(numbers, np.int32)[encoded.indices.to_numpy()]

    def _append(self, file: str, piece: Piece) -> None:
        if not self._template:
            self._template, self._first_file = map_named(lambda _, array: array[:0].copy(), piece), file
        for name in [name for name in self._template if name not in piece and name not in _USUAL]:
            self._notes.append(f"Column {name} is left out, as {file} lacks it.")
            self._left_out.add(name)
            del self._template[name]
        for name in [name for name in piece if name not in self._template and name not in _USUAL]:
            if name not in self._left_out:
                self._notes.append(f"Column {name} is left out, as {self._first_file} lacks it.")
                self._left_out.add(name)
            del piece[name]
        if piece["action"].dtype != self._template["action"].dtype:
            raise DataError("Some rows have whole numbers as actions, and others not. Pass --discrete or --continuous.")
        if self._spool is None and _gains_gaps(self._template["obs"], piece["obs"]):
            for name in self._template.keys() & {"obs", "next_obs"} & piece.keys():
                self._parts[name] = self._array(name, self._template[name]).astype(piece[name].dtype)
                self._template[name] = piece[name][:0].copy()
        require_same_layout(layout(self._template), layout(piece), self._first_file, file)
        for name, array in leaves(piece).items():
            self._lengths[name] = self._lengths.get(name, 0) + len(array)
            if self._spool is not None:
                with self._spool_file(self._spool, name).open("ab") as out:
                    out.write(array.data)
            elif (earlier := self._parts.get(name)) is None:
                self._parts[name] = array
            else:
                grown = self._parts[name] = earlier if isinstance(earlier, bytearray) else bytearray(earlier.data)
                grown.extend(array.reshape(-1).view(np.uint8).data)

    def _spool_file(self, spool: Path, name: str) -> Path:
        return spool / str(list(self._lengths).index(name))

    def _column(self, name: str, empty: np.ndarray) -> Column:
        if self._spool is not None:
            return spooled(self._spool_file(self._spool, name), (self._lengths[name], *empty.shape[1:]), empty.dtype)
        return Stored(self._array(name, empty))

    def _array(self, name: str, empty: np.ndarray) -> np.ndarray:
        part = self._parts.pop(name)
        return part if isinstance(part, np.ndarray) else np.frombuffer(part, empty.dtype).reshape(-1, *empty.shape[1:])


def _gains_gaps(before: Tree, now: Tree) -> bool:
    """Whole numbers become floats at their first gap."""
    arrays = isinstance(before, np.ndarray) and isinstance(now, np.ndarray) and before.shape[1:] == now.shape[1:]
    return arrays and before.dtype.kind != "f" and now.dtype.kind == "f" and bool(np.isnan(now).any())


def whole_if_possible(actions: Column) -> Column:
    spans = (actions.span(rows) for rows in blocks(len(actions), actions.row_bytes))
    if not all(((span >= 0) & (span < 2**24) & (span == span.round())).all() for span in spans):
        return actions
    return Stored(usual_actions(actions.span(slice(None)), discrete=True, first_row=0))
