"""Episodes that are given by an id column."""

from dataclasses import dataclass

import numpy as np

from ding_ext.data.episodes.pieces import EPISODE, Piece
from ding_ext.errors import DataError
from ding_ext.tree import Tree, leaves


@dataclass
class _Seen:
    number: int
    file: int
    #: Whether its latest row has no end flag, and what that row's next observation hashes to.
    open: bool = True
    leads_to: int | None = None


class EpisodeNumbers:
    """Numbers episodes by first appearance.

    Some loggers let an episode run across files, and others count from 0 again in each. So an id carries over to
    another file only if its episode had not ended, and the observations show that it goes on. Without next
    observations, it must be the id that ended the previous file, and not also the one that began it.
    """

    def __init__(self) -> None:
        self._seen: dict[object, _Seen] = {}
        #: The id of each number.
        self.labels: list[object] = []
        self._file = 0
        self._first: object = None
        self._last: object = None

    def number(self, piece: Piece, ends: np.ndarray, file: int) -> np.ndarray:
        ids = piece[EPISODE]
        if ids.dtype.kind == "f" and np.isnan(ids).any():
            raise DataError(f"Row {np.isnan(ids).argmax()} has no episode id.")
        distinct, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
        lasts = np.zeros(len(distinct), np.int64)
        lasts[inverse] = np.arange(len(ids))
        labels, numbers = distinct.tolist(), np.empty(len(distinct), np.int64)
        runs_on = file != self._file and labels[inverse[0]] == self._last != self._first
        if file != self._file:
            self._file, self._first = file, labels[inverse[0]]
        self._last = labels[inverse[-1]]
        for index in firsts.argsort():
            seen, first, last = self._seen.get(labels[index]), firsts[index], lasts[index]
            if seen is not None and seen.file != file:
                goes_on = seen.leads_to == _hash(piece["obs"], first) if "next_obs" in piece else runs_on and not first
                seen = seen if seen.open and goes_on else None
            if seen is None:
                seen = self._seen[labels[index]] = _Seen(len(self.labels), file)
                self.labels.append(labels[index])
            seen.file, seen.open, numbers[index] = file, not ends[last], seen.number
            if seen.open and "next_obs" in piece:
                seen.leads_to = _hash(piece["next_obs"], last)
        return numbers[inverse]


def _hash(obs: Tree, row: int) -> int:
    return hash(tuple(leaf[row].tobytes() for leaf in leaves(obs).values()))
