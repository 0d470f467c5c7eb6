"""Transitions as tuples, such as (s, a, r, s', done), which is what most replay buffers of one's own hold."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ding_ext.data.episodes.pieces import OPEN, Piece
from ding_ext.errors import DataError
from ding_ext.tree import Tree, leaves, stack_rows

_SAMPLE = 1000


def piece_of(rows: Sequence[Sequence[Tree]], notes: list[str]) -> Piece:
    """s' may stand anywhere after the action, and be None at a terminal state. The rest are the reward and flags."""
    places = [place for place in (3, 2, 4, 5) if place < len(rows[0]) and _is_like_obs(rows[:_SAMPLE], place)]
    if not places:
        raise DataError("Its transitions are tuples, but none of their parts is a next observation like the first.")
    place = max(places, key=lambda place: _follows(rows[:_SAMPLE], place).mean() > 0.5)
    roles = zip(("reward", "terminated", "truncated"), sorted(set(range(2, len(rows[0]))) - {place}), strict=False)
    piece = {
        role: stack_rows([row[index] for row in rows], list) for role, index in [("obs", 0), ("action", 1), *roles]
    }
    piece["next_obs"] = stack_rows([row[0] if row[place] is None else row[place] for row in rows], list)
    if isinstance(piece.get("truncated"), dict):  # the infos
        del piece["truncated"]
    piece.setdefault("terminated", [row[place] is None for row in rows])
    flags, follows = np.reshape(piece["terminated"][:_SAMPLE], -1), _follows(rows[:_SAMPLE], place)
    if len(flags) == len(follows) and 0.5 < follows.mean() < 1 and np.mean((flags != 0) == follows) > 0.95:
        notes.append("The transitions' flag is 1 wherever the episode goes on, so it is read as `not done`.")
        piece["terminated"] = np.equal(piece["terminated"], 0)
    return piece if "truncated" in piece else {**piece, OPEN: piece["terminated"]}


def _is_like_obs(rows: Sequence[Sequence[Tree]], place: int) -> bool:
    def shapes(value: Any) -> dict[str, tuple[int, ...]]:
        return {name: np.shape(leaf) for name, leaf in leaves(value).items()}

    first = next((row for row in rows if row[place] is not None), None)
    return first is not None and shapes(first[place]) == shapes(first[0])


def _follows(rows: Sequence[Sequence[Tree]], place: int) -> np.ndarray:
    """For each row, whether that part is the next row's observation."""

    def same(first: Any, second: Any) -> bool:
        return first is not None and all(map(np.array_equal, leaves(first).values(), leaves(second).values()))

    return np.array([*(same(row[place], after[0]) for row, after in pairwise(rows)), False])
