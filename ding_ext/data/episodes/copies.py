"""Finds the rows that a log holds twice. Equal rows alone prove nothing, as a small world repeats itself."""

import zlib

import numpy as np

from ding_ext.data.episodes.columns import blocks
from ding_ext.data.episodes.log import rows_of
from ding_ext.data.episodes.pieces import ENDS, EPISODE, NO_ACTION, STEP
from ding_ext.data.episodes.rows import FILE, Rows, last_of, starts_of
from ding_ext.tree import leaves

#: An export has at least this many rows, and is appended at most this often. Anything else is a world that cycles.
_FEWEST_ROWS, _MOST_REPEATS = 10, 4
_SHORTEST_OVERLAP = 16


def drop(rows: Rows, kept: np.ndarray, notes: list[str]) -> None:
    """Keep these rows, in this order, and say how many copies that leaves out."""
    if count := len(rows) - len(kept):
        notes.append(f"{count:,} of {len(rows):,} rows are copies of others. Each counts once.")
    rows.keep(kept)


def drop_repeated_export(rows: Rows, notes: list[str]) -> None:
    """If the whole log is one sequence of rows, repeated."""
    period = len(rows)
    for parts in (2, 2, 2, 3, 3, 5, 7):
        if period % parts == 0 and _repeats(rows, period, period // parts):
            period //= parts
    if period >= _FEWEST_ROWS and 1 < len(rows) // period <= _MOST_REPEATS:
        drop(rows, np.arange(period), notes)


def drop_overlaps_of_files(rows: Rows, notes: list[str]) -> None:
    """If a file begins with the rows that the one before it ends with."""
    starts, found = starts_of(last_of(rows.marks[FILE])), np.zeros(len(rows), bool)
    for previous, start, end in zip(starts, starts[1:], starts[2:], strict=False):
        places = np.arange(max(previous + 1, 2 * start - end), start - _SHORTEST_OVERLAP + 1)
        rewards = rows.columns["reward"].span(slice(previous, end))
        for offset in range(_SHORTEST_OVERLAP):
            places = places[rewards[places - previous + offset] == rewards[min(start + offset, end - 1) - previous]]
        for offset in range(_SHORTEST_OVERLAP):
            places = (
                places[_are_equal(rows, places + offset, np.full(len(places), start + offset))]
                if len(places)
                else places
            )
        if len(places) == 1:  # or else the world repeats itself
            overlap = np.arange(start - places[0])
            found[start + overlap] = _are_equal(rows, places[0] + overlap, start + overlap).all()
    if found.any():
        drop(rows, np.flatnonzero(~found), notes)


def _are_equal(rows: Rows, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    found = rows.same(first, second)
    for mark in (rows.marks[name] for name in (EPISODE, STEP, *ENDS) if name in rows.marks):
        found &= np.nan_to_num(mark[first]) == np.nan_to_num(mark[second])
    return found


def _repeats(rows: Rows, length: int, period: int) -> bool:
    parts = (np.arange(count) for count in (min(64, length - period), length - period))  # a few rows rule out most logs
    return all(_are_equal(rows, first, first + period).all() for first in parts)


def at_one_step(rows: Rows, order: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """(N,) whether a row repeats an earlier one with the same keys. `order` sorts the rows by those."""
    last = last_of(*(key[order] for key in keys))
    tied = ~(last & np.roll(last, 1))
    places, ties = order[tied], np.cumsum(np.roll(last, 1))[tied]
    bare = rows.flag(NO_ACTION)  # such a row has stand-ins in its empty cells, so only its reward is compared
    by_content = np.lexsort((np.where(bare[places], rows.rewards[places], _digests(rows, places)), bare[places], ties))
    places, ties = places[by_content], ties[by_content]
    first, second = places[:-1], places[1:]
    same = np.where(bare[first], rows.same(first, second, []), rows.same(first, second))
    found = np.zeros(len(rows), bool)
    found[second[same & (ties[1:] == ties[:-1]) & (bare[first] == bare[second])]] = True
    return found


def _digests(rows: Rows, places: np.ndarray) -> np.ndarray:
    """A number for each of these rows, which equal rows share."""
    found = np.zeros(len(places))
    for name, column in leaves({name: rows.columns[name] for name in ("obs", "action", "reward")}).items():
        mixing = np.random.default_rng(zlib.crc32(name.encode())).random(column.row_bytes // column.dtype.itemsize)
        for block in blocks(len(places), 8 * column.row_bytes):
            values = column.take(places[block]).numpy().reshape(-1, len(mixing))
            found[block] += (np.nan_to_num(values) * mixing).sum(1)
    return found


def of_whole_ids(rows: Rows, order: np.ndarray) -> np.ndarray:
    """(N,) whether a row is in a second copy of all its id's rows. `order` sorts the rows by id."""
    starts = starts_of(last_of(rows.marks[EPISODE][order]))
    firsts, halves = starts[:-1], np.diff(starts) // 2
    middle = firsts + np.maximum(halves, 1)
    unbroken = order[middle - 1] - order[firsts] == halves - 1
    parted = unbroken & (halves > 1) & (order.take(middle, mode="clip") > order[middle - 1] + 1)
    chosen = (np.diff(starts) % 2 == 0) & (parted | rows.flag(*ENDS)[order[middle - 1]]) & (halves > 1)
    found = np.zeros(len(rows), bool)
    if chosen.any():
        firsts, halves = firsts[chosen], halves[chosen]
        second = order[rows_of(firsts + halves, halves)]
        same = rows.same(order[rows_of(firsts, halves)], second)
        found[second] = np.repeat(np.logical_and.reduceat(same, halves.cumsum() - halves), halves)
    return found
