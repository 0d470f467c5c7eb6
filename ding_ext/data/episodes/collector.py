"""Gathers the pieces of one or more files into whole columns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ding_ext.data.episodes.columns import Column, Stored, blocks, spooled
from ding_ext.data.episodes.ids import EpisodeNumbers
from ding_ext.data.episodes.pieces import END, EPISODE, FIRST, FLAGS, NO_ACTION, PADDED, Piece, clean, usual_actions
from ding_ext.data.table import layout, require_same_layout
from ding_ext.errors import DataError
from ding_ext.spec.spec import Spec
from ding_ext.tree import Tree, leaves, map_named

_USUAL = ("obs", "action", "reward", "next_obs", "final_obs", EPISODE)
_GOES_ON = "goes on"


@dataclass(frozen=True)
class Steps:
    """Logged steps that are not yet cut into episodes."""

    columns: dict[str, Tree]
    terminated: np.ndarray
    #: The rows at which an episode ends whatever `terminated` says: by a time limit, or as the format marks it.
    marked: np.ndarray
    #: The rows after which the format says that the episode goes on.
    goes_on: np.ndarray
    #: Whether every file has a column for time limits.
    marks_time_limits: bool
    #: The row after each file's last.
    file_ends: np.ndarray
    #: The id of each episode number, as the reader gave it; and the place of those ids in natural order.
    id_labels: list[Any]
    id_ranks: np.ndarray | None = None
    spec: Spec = field(default_factory=Spec)
    rewarded: bool = True

    @property
    def ends(self) -> np.ndarray:
        return self.marked | (self.terminated & ~self.goes_on)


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
        self._parts: dict[str, list[np.ndarray]] = {}
        self._lengths: dict[str, int] = {}
        self._flags: dict[str, list[np.ndarray]] = {name: [] for name in (*FLAGS, _GOES_ON)}
        #: The first file with no rewards.
        self._unrewarded = ""
        self._has_rewards = False
        self._episodes = EpisodeNumbers()
        self._marks_time_limits = True
        self._file_ends = [0]

    def add_file(self, name: str, pieces: Iterable[Mapping[str, Tree]], found: Found | None = None) -> int:
        """Return its rows. `found` changes as the reader yields the pieces."""
        rows = 0
        for raw in pieces:
            piece = clean(
                raw, rows, self._discrete, self._template, bool(found and found.gaps), bool(found and found.precise)
            )
            count = len(piece["action"])
            if not count:
                continue
            rows += count
            self._marks_time_limits &= "truncated" in piece
            self._has_rewards |= "reward" in piece
            if "reward" not in piece:
                piece["reward"], self._unrewarded = np.zeros(count, np.float32), self._unrewarded or name
            if END in piece:
                piece[_GOES_ON] = ~piece[END]
            flags = {flag: piece.pop(flag, np.zeros(count, bool)) for flag in self._flags}
            for flag, parts in self._flags.items():
                parts.append(flags[flag])
            if EPISODE in piece:
                ends = flags["truncated"] | flags[END] | (flags["terminated"] & ~flags[_GOES_ON])
                piece[EPISODE] = self._episodes.number(piece, ends, file=len(self._file_ends))
            self._append(name, piece)
        if rows:
            self._file_ends.append(self._file_ends[-1] + rows)
        return rows

    def steps(self, untyped: bool = False) -> Steps:
        if not self._template:
            raise DataError("Column obs has no rows: the log is empty.")
        flags = {name: np.concatenate(parts) for name, parts in self._flags.items()}
        columns = map_named(self._column, self._template)
        # An empty cell makes floats of a column of whole numbers.
        if (untyped or flags[NO_ACTION].any()) and self._discrete is None:
            columns["action"] = _whole_if_possible(columns["action"])
        for name, values in ((NO_ACTION, flags[NO_ACTION] | flags[PADDED]), (FIRST, flags[FIRST])):
            if values.any():
                columns[name] = Stored(values)
        if self._unrewarded and self._has_rewards:
            self._notes.append(f"{self._unrewarded} has no rewards, so the whole log counts as one with none.")
        return Steps(
            columns,
            flags["terminated"],
            flags["truncated"] | flags[END],
            flags[_GOES_ON],
            self._marks_time_limits,
            np.array(self._file_ends[1:]),
            self._episodes.labels,
            rewarded=not self._unrewarded,
        )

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
            self._template.update({name: piece[name][:0] for name in ("obs", "next_obs") if name in piece})
        require_same_layout(layout(self._template), layout(piece), self._first_file, file)
        for name, array in leaves(piece).items():
            self._lengths[name] = self._lengths.get(name, 0) + len(array)
            if self._spool is None:
                self._parts.setdefault(name, []).append(array)
            else:
                with self._spool_file(self._spool, name).open("ab") as out:
                    out.write(array.data)

    def _spool_file(self, spool: Path, name: str) -> Path:
        return spool / str(list(self._lengths).index(name))

    def _column(self, name: str, empty: np.ndarray) -> Column:
        if self._spool is not None:
            return spooled(self._spool_file(self._spool, name), (self._lengths[name], *empty.shape[1:]), empty.dtype)
        parts = self._parts.pop(name)
        return Stored(parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=empty.dtype))


def _gains_gaps(before: Tree, now: Tree) -> bool:
    """Whole numbers become floats at their first gap."""
    arrays = isinstance(before, np.ndarray) and isinstance(now, np.ndarray) and before.shape[1:] == now.shape[1:]
    return arrays and before.dtype.kind != "f" and now.dtype.kind == "f" and bool(np.isnan(now).any())


def _whole_if_possible(actions: Column) -> Column:
    spans = (actions.span(rows) for rows in blocks(len(actions), actions.row_bytes))
    if not all(((span >= 0) & (span < 2**24) & (span == span.round())).all() for span in spans):
        return actions
    return Stored(usual_actions(actions.span(slice(None)), discrete=True, first_row=0))
