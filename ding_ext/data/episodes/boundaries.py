"""Decides where episodes end, and how."""

from __future__ import annotations

import numpy as np

from ding_ext.data.episodes.collector import Steps
from ding_ext.data.episodes.columns import Column, Following, Reordered, Stored, blocks
from ding_ext.data.episodes.ids import episode_order
from ding_ext.data.episodes.log import Log, breaks, rows_of
from ding_ext.data.episodes.pieces import EPISODE, STEP
from ding_ext.data.tree import Tree, leaves, map_tree
from ding_ext.errors import DataError

_SAMPLE = 2048


def cut(steps: Steps, notes: list[str], time_limit: int | None = None) -> Log:
    """Cut steps into episodes, and add to `notes` whatever had to be assumed."""
    columns, terminal = dict(steps.columns), steps.terminated
    ends = terminal | steps.truncated  # a row with both flags is terminal
    final = columns.pop("final_obs", None)
    counter = columns.pop(STEP).span(slice(None)) if STEP in columns else None
    if EPISODE in columns:
        ids = columns.pop(EPISODE).span(slice(None))
        if (order := episode_order(ids, counter)) is not None:
            columns = map_tree(lambda column: _reorder(column, order), columns)
            ids, terminal, ends = ids[order], terminal[order], ends[order]
            counter = None if counter is None else counter[order]
        ends = ends | np.append(np.diff(ids) != 0, True)
    else:
        if unfinished := int((~ends[steps.file_ends - 1]).sum()):
            where = "The" if len(steps.file_ends) == 1 else f"In {unfinished} files the"
            notes.append(f"{where} last episode has no end flag; it is kept, as truncated.")
        ends[steps.file_ends - 1] = True
    if counter is not None:
        ends = _end_at_jumps(counter, ends, notes)
    if "next_obs" in columns:
        ends = _end_at_breaks(columns["obs"], columns["next_obs"], ends, steps.marks_time_limits, notes)
    if time_limit is not None and final is None:
        ends = _end_at_limit(ends, time_limit)

    starts = np.concatenate([[0], np.flatnonzero(ends) + 1])
    lengths, terminated = np.diff(starts), terminal[starts[1:] - 1]
    if time_limit is not None:
        terminated &= lengths < time_limit
    elif not steps.marks_time_limits:
        _suspect_time_limit(lengths, terminated, notes)

    sizes = lengths
    if final is not None:
        columns["next_obs"] = map_tree(lambda obs, last: Following(obs, last, starts), columns["obs"], final)
    elif "next_obs" not in columns:
        columns["next_obs"] = map_tree(lambda obs: Following(obs, None, starts), columns["obs"])
        sizes = lengths - ~terminated  # where a truncated episode's last step led is not known
    if not sizes.any():
        raise DataError("There are no transitions: every episode is one truncated step with no next observation.")
    return Log.of(columns, starts, sizes, terminated)


def _reorder(column: Column, order: np.ndarray) -> Column:
    return Stored(column.array[order]) if isinstance(column, Stored) else Reordered(column, order)


def _end_at_jumps(counter: np.ndarray, ends: np.ndarray, notes: list[str]) -> np.ndarray:
    """Also end an episode where the step number does not go up by one. If it seldom does, it counts something else."""
    jumps = np.append(np.diff(counter) != 1, False) & ~ends
    if not 0 < 2 * jumps.sum() <= (~ends).sum():
        return ends
    notes.append(
        f"The step number jumps in {jumps.sum()} places with no end flag (first after row {jumps.argmax()}). "
        "Episodes are cut there, as truncated."
    )
    return ends | jumps


def _end_at_breaks(obs: Tree, next_obs: Tree, ends: np.ndarray, flagged: bool, notes: list[str]) -> np.ndarray:
    """Also end an episode where the next observation is not the following row's: a reset that no flag marks."""
    if flagged and not _sample_has_break(obs, next_obs, ends):
        return ends
    unmarked = breaks(obs, next_obs) & ~ends
    count, inner = int(unmarked.sum()), int((~ends).sum())
    if 2 * count > inner and ends[:-1].any():
        notes.append(
            f"In {count} of {inner} rows next_obs is not the following row's obs. If the rows are shuffled, "
            "single transitions are still right, but returns, n-step targets, frame stacks and windows are not."
        )
        return ends
    if count:
        notes.append(
            f"{count} episodes end with no flag, where next_obs is not the following row's obs "
            f"(first at row {unmarked.argmax()}); they count as truncated."
        )
    return ends | unmarked


def _sample_has_break(obs: Tree, next_obs: Tree, ends: np.ndarray) -> bool:
    """A file that marks its time limits is only spot-checked, which halves the time to load it."""
    rows = np.unique(np.linspace(0, len(ends) - 1, _SAMPLE).astype(np.int64))
    rows = rows[~ends[rows]]
    pairs = zip(leaves(obs).values(), leaves(next_obs).values(), strict=True)
    return any(
        not now.take(rows[block] + 1).equal(following.take(rows[block]))
        for now, following in pairs
        for block in blocks(len(rows), now.row_bytes)
    )


def _end_at_limit(ends: np.ndarray, time_limit: int) -> np.ndarray:
    lengths = np.diff(np.flatnonzero(ends), prepend=-1)
    step_in_episode = rows_of(np.zeros_like(lengths), lengths)
    return ends | (step_in_episode % time_limit == time_limit - 1)


def _suspect_time_limit(lengths: np.ndarray, terminated: np.ndarray, notes: list[str]) -> None:
    longest = int(lengths.max())
    count = int((terminated & (lengths == longest)).sum())
    if count >= 3 and longest >= 20:
        notes.append(
            f"{count} terminated episodes stop at exactly {longest} steps and none is longer. If that is a time "
            f"limit, pass time_limit={longest} (--time-limit {longest}), or values will be cut off there."
        )
