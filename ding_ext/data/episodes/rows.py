"""A log's rows on their way to episodes, and what is known of how to read them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from torch import Tensor

from ding_ext.data.episodes.columns import Reordered, Stored, blocks
from ding_ext.data.episodes.pieces import STEP
from ding_ext.spec.history import HistorySpec
from ding_ext.spec.spec import Spec
from ding_ext.tree import Tree, leaves, map_tree

Ends = Literal["terminated", "truncated"]
#: Marks that no reader gives: the number of a row's file, and whether the row is the last of its episode.
FILE, LAST = "file", "last row"
#: A mark: when the row was logged. Unlike a step, it orders and cuts nothing.
TIME = "time of logging"
#: A mark: how many steps of its episode came before the row, also those that are left out.
POSITION = "position in episode"
#: A step above this is a time, in seconds since 1970 or in a finer unit.
LARGEST_COUNT = 1e8


@dataclass(frozen=True)
class Rules:
    """What the user has said, and what a table's names have shown."""

    time_limit: int | None = None
    ends: Ends | None = None
    #: Whether each row holds the action and the reward that led to it.
    lagged: bool | None = None
    #: Takes flags at their word, and infers nothing about how an episode ends.
    literal: bool = False
    bandit: bool = False
    #: False for rows that a program passes, of which none is a copy or padding.
    from_files: bool = True
    #: The table's column for each role, and the roles that the user has mapped.
    names: Mapping[str, str] = field(default_factory=dict)
    mapped: Collection[str] = ()


@dataclass
class Rows:
    columns: dict[str, Tree]
    #: (N,) arrays of what is known of each row. A flag that the log lacks has no entry.
    marks: dict[str, np.ndarray]
    #: Whether every file has a column for time limits.
    marks_time_limits: bool = False
    #: The id of each episode number, and a function from those to their places in natural order.
    ids: Sequence[Any] = ()
    rank_ids: Callable[[], np.ndarray] | None = None
    spec: Spec = field(default_factory=Spec)
    #: Whether the columns are in files, and must stay there.
    spooled: bool = False
    #: Whether actions are floats only for lack of a type, so that whole ones are discrete.
    untyped: bool = False
    #: The sum of the absolute rewards of the rows that are left out, copies and padding aside.
    lost_reward: float = 0.0
    #: What cutting them into episodes has found out, by which a policy later finds a row's history.
    history: HistorySpec = field(default_factory=HistorySpec)

    def __len__(self) -> int:
        return len(self.marks[FILE])

    def flag(self, *names: str) -> np.ndarray:
        """(N,) whether any of these flags is set."""
        found = np.zeros(len(self), bool)
        for name in self.marks.keys() & names:
            found |= self.marks[name]
        return found

    @property
    def rewards(self) -> np.ndarray:
        return self.columns["reward"].span(slice(None))

    @property
    def has_clock(self) -> bool:
        """Whether the steps are dates, or other times that are too fine or too large to be counts."""
        if not self.spec.timed or STEP not in self.marks:
            return False
        return bool(np.nanmin(self.marks[STEP]) > LARGEST_COUNT or (self.marks[STEP] % 1 > 0).any())

    def keep(self, order: np.ndarray) -> None:
        """Keep these rows alone, in this order. No column is copied until `settled`."""
        if len(order) == len(self) and (order[1:] > order[:-1]).all():
            return
        episodes = np.cumsum(np.roll(self.marks[LAST], 1))[order] if LAST in self.marks else None
        for name in self.columns.keys() - {"final_obs"}:  # that has a row for each episode, and only the first are kept
            self.columns[name] = map_tree(lambda column: Reordered(column, order), self.columns[name])
        self.marks = {name: values[order] for name, values in self.marks.items()}
        if episodes is not None:
            self.marks[LAST] = last_of(episodes)

    def settled(self, tree: Tree) -> Tree:
        """These columns as plain arrays, if they are in memory."""
        if self.spooled:
            return tree
        return map_tree(lambda each: Stored(each.span(slice(None))) if isinstance(each, Reordered) else each, tree)

    def same(self, first: np.ndarray, second: np.ndarray, names: Sequence[str] = ("action", "obs")) -> np.ndarray:
        """For each pair of rows, whether the reward and these columns are equal."""
        alike = np.arange(len(first))
        for column in leaves({name: self.columns[name] for name in ("reward", *names)}).values():
            parts = (alike[block] for block in blocks(len(alike), 2 * column.row_bytes))
            kept = [part[_equal(column.take(first[part]), column.take(second[part]))] for part in parts]
            alike = np.concatenate([alike[:0], *kept])
        found = np.zeros(len(first), bool)
        found[alike] = True
        return found

    def breaks_at(self, places: np.ndarray) -> np.ndarray:
        """For each of these rows, whether its next observation differs from the following row's observation."""
        found = np.zeros(len(places), bool)
        for now, following in zip(*(leaves(self.columns[name]).values() for name in ("obs", "next_obs")), strict=True):
            for block in blocks(len(places), 2 * now.row_bytes):
                found[block] |= ~_equal(following.take(places[block]), now.take(places[block] + 1))
        return found


def _equal(first: Tensor, second: Tensor) -> np.ndarray:
    one, other = (values.numpy().reshape(len(values), -1) for values in (first, second))
    return ((one == other) | ((one != one) & (other != other))).all(1)  # two gaps are alike


def last_of(*keys: np.ndarray) -> np.ndarray:
    """(N,) whether each row is the last of a run with equal keys."""
    last = np.zeros(len(keys[0]), bool)
    last[-1:] = True
    for key in keys:
        last[:-1] |= key[1:] != key[:-1]
    return last


def starts_of(last: np.ndarray) -> np.ndarray:
    """(E + 1,) the first row of each run, then the number of rows."""
    return np.concatenate([[0], np.flatnonzero(last) + 1])


def before(flags: np.ndarray) -> np.ndarray:
    """(N,) whether the following row has the flag."""
    return np.append(flags[1:], False)


def after(flags: np.ndarray) -> np.ndarray:
    """(N,) whether the previous row has the flag."""
    return np.append(False, flags[:-1])
