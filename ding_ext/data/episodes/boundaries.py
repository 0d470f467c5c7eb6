"""Decides where episodes end, and how, by one rule for every format.

A terminal flag says that nothing follows a transition's reward. It also ends the episode, unless the log marks the
episode's end apart and goes on past the flag, as a maze does that flags every step at its goal.
"""

from dataclasses import replace

import numpy as np

from ding_ext.data.episodes import ordering
from ding_ext.data.episodes.collector import Steps
from ding_ext.data.episodes.columns import Column, Following, Reordered, Stored, blocks
from ding_ext.data.episodes.log import Log, breaks, rows_of
from ding_ext.data.episodes.pieces import EPISODE, FIRST, NO_ACTION, STEP
from ding_ext.errors import DataError
from ding_ext.spec.spec import MASK, NEXT_MASK, Spec
from ding_ext.tree import Tree, leaves, map_tree

_SAMPLE = 2048


def cut(steps: Steps, notes: list[str], time_limit: int | None = None, step_mapped: bool = False) -> Log:
    """Cut steps into episodes, and add to `notes` whatever had to be assumed."""
    columns, spec = dict(steps.columns), steps.spec.with_objective(rewarded=steps.rewarded)
    final = columns.pop("final_obs", None)
    ids, counter, no_action, first = (
        columns.pop(name).span(slice(None)) if name in columns else None for name in (EPISODE, STEP, NO_ACTION, FIRST)
    )
    terminal, marked, ends = steps.terminated, steps.marked, steps.ends  # a row with both flags is terminal
    file_rows = np.diff(steps.file_ends, prepend=0)
    files = np.repeat(np.arange(len(file_rows), dtype=np.min_scalar_type(len(file_rows))), file_rows)
    if counter is not None and step_mapped and not spec.timed:
        spec = replace(spec, timed=not ordering.counts_steps(files if ids is None else ids, counter))
    if ids is None and first is None and not spec.timed:
        _note_unfinished(steps, ends if no_action is None else ends | no_action, notes)
    episodes, order = _ordered(steps, spec, files if ids is None else ids, counter, ids is not None or step_mapped)
    if order is not None:
        columns = map_tree(lambda column: _reorder(column, order), columns)
        episodes, terminal, marked, ends = episodes[order], terminal[order], marked[order], ends[order]
        counter, no_action, first = (each if each is None else each[order] for each in (counter, no_action, first))
    apart = np.append(np.diff(episodes) != 0, True)
    if first is not None:
        apart |= np.roll(first, -1)
    if (marked.any() or ids is not None or first is not None) and _flags_stay_set(columns, ends, marked | apart):
        notes.append(
            f"{(ends & ~marked & ~apart).sum():,} terminal flags come in runs inside episodes, as at a goal. "
            "They stay terminal transitions, and end no episode."
        )
        ends = marked
    if counter is not None:
        apart |= (_gaps if spec.timed else _jumps)(counter, ends | apart, notes)
    ends = ends | apart
    last_seen = None
    if no_action is not None:
        kept, last_seen, terminal, ends = _without_bare_rows(no_action, apart, terminal, ends, notes)
        whole, columns = columns, map_tree(lambda column: _reorder(column, kept), columns)
        if not len(kept):
            raise DataError("No row has an action.")
    if "next_obs" in columns:
        ends = _end_at_breaks(columns["obs"], columns["next_obs"], ends, steps.marks_time_limits, notes)
    if time_limit is not None and final is None:
        ends = _end_at_limit(ends, time_limit)

    starts = np.concatenate([[0], np.flatnonzero(ends) + 1])
    lengths, terminated = np.diff(starts), terminal[starts[1:] - 1]
    if (
        first is not None
        and not (terminal.any() or steps.marks_time_limits)
        and lengths[:-1].min(initial=lengths.max()) < lengths.max()
    ):
        notes.append("The log says where episodes start, but not how they end. All count as truncated.")
    if time_limit is not None:
        terminated &= lengths < time_limit
    elif not steps.marks_time_limits:
        _suspect_time_limit(lengths, terminated, notes)

    sizes = lengths
    if "next_obs" not in columns:
        known = np.full(len(lengths), final is not None)
        if last_seen is not None:
            rows = last_seen[starts[1:] - 1]
            final, known = map_tree(lambda obs: _reorder(obs, rows), whole["obs"]), rows != kept[starts[1:] - 1]
            if MASK in columns:
                columns[NEXT_MASK] = Following(columns[MASK], _reorder(whole[MASK], rows), starts)
        finals = [] if final is None else [final]
        columns["next_obs"] = map_tree(lambda obs, last=None: Following(obs, last, starts), columns["obs"], *finals)
        sizes = lengths - ~(terminated | known)  # where a truncated episode's last step led may not be known
    elif MASK in columns and NEXT_MASK not in columns and len(columns[MASK].shape) == 2:
        unknown = (ends | breaks(columns["obs"], columns["next_obs"]))[:, None]
        columns[NEXT_MASK] = Stored(np.maximum(np.roll(columns[MASK].span(slice(None)), -1, 0), unknown))
    if not sizes.any():
        raise DataError(
            "There are no transitions: every episode is one truncated step with no next observation. "
            "If each row is a decision of its own, pass bandit=True (--bandit)."
        )
    return replace(Log.of(columns, starts, sizes, terminated, np.flatnonzero(terminal & ~ends)), spec=spec)


def _flags_stay_set(columns: dict[str, Tree], ends: np.ndarray, marked: np.ndarray) -> bool:
    """Say whether the terminal flags between marked ends belong to states that an episode stays in.

    Episodes of one step also give flags in a row. There a flag is no likelier after a flag than after any other step,
    the observations jump, and a time limit is counted from the last flag.
    """
    inner, following = ends & ~marked, np.roll(ends, -1)
    if (inner & following).sum() < (2 if "next_obs" in columns else 5) or ends.all():
        return False
    if following[inner].mean() < max(0.5, 2 * (following & ~ends & ~marked).sum() / (~ends).sum()):
        return False
    if "next_obs" in columns:
        return bool(breaks(columns["obs"], columns["next_obs"])[inner].mean() < 0.1)
    last_rows = np.flatnonzero(ends | marked)
    lengths, after_a_flag = np.diff(last_rows, prepend=-1), np.roll(inner[last_rows], 1) & marked[last_rows]
    timed_out = after_a_flag & (lengths == lengths.max())
    return bool(timed_out.sum() < max(after_a_flag.sum() / 2, 1) or (lengths == lengths.max()).sum() < 2)


def _note_unfinished(steps: Steps, ends: np.ndarray, notes: list[str]) -> None:
    if unfinished := int((~ends[steps.file_ends - 1]).sum()):
        where = "The" if len(steps.file_ends) == 1 else f"In {unfinished} files the"
        notes.append(f"{where} last episode has no end flag; it is kept, as truncated.")


def _ordered(
    steps: Steps, spec: Spec, ids: np.ndarray, counter: np.ndarray | None, sortable: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a number for each row's episode, and the order of the rows, or None if they are in it already.

    Episodes go by their ids, so that the rows' order in the file does not count. Those of a table of plain numbers
    keep the order in which they first appear, which stored runs rely on.
    """
    ends = steps.ends
    if spec.timed and counter is not None:
        # A site's rows may be spread over the files in any way, unless its times start again in each.
        shared = np.zeros_like(ids) if steps.id_ranks is None else steps.id_ranks[ids]
        ids = ids if ordering.has_repeats(shared, counter) else shared
        order = counter.argsort(kind="stable") if ends.all() else ordering.by_time(ids, counter, ends)
    else:
        if steps.id_ranks is not None and not spec.is_plain:
            ids = steps.id_ranks.argsort(kind="stable").argsort()[ids]
        counter = counter if sortable else None
        if counter is None and (ids[1:] >= ids[:-1]).all():  # sorting would take 24 bytes a row
            return ids, None
        order = ordering.by_steps(ids, counter, ends)
    return ids, order if (np.diff(order) != 1).any() else None


def _without_bare_rows(
    bare: np.ndarray, apart: np.ndarray, terminal: np.ndarray, ends: np.ndarray, notes: list[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """A row with no action ends its episode, and is the observation that the row before it led to.

    Returns the other rows, and for each: the row of its last observation if it ends an episode, and its two flags.
    """
    before_bare = np.append(bare[1:], False) & ~apart
    if inside := int((bare & ~(ends | np.roll(ends, 1))).sum()):
        notes.append(f"{inside} rows with no action have no end flag. Episodes are cut there, as truncated.")
    kept, terminal = np.flatnonzero(~bare), terminal | (before_bare & np.roll(terminal, -1))
    return kept, kept + before_bare[kept], terminal[kept], (ends | before_bare)[kept]


def _reorder(column: Column, order: np.ndarray) -> Column:
    return Stored(column.array[order]) if isinstance(column, Stored) else Reordered(column, order)


def _jumps(counter: np.ndarray, ends: np.ndarray, notes: list[str]) -> np.ndarray:
    """Where the step number does not go up by one. If it seldom does, it counts something else."""
    jumps = np.append(np.diff(counter) != 1, False) & ~ends
    if not 0 < 2 * jumps.sum() <= (~ends).sum():
        return np.zeros_like(ends)
    notes.append(
        f"The step number jumps in {jumps.sum()} places with no end flag (first after row {jumps.argmax()}). "
        "Episodes are cut there, as truncated."
    )
    return jumps


def _gaps(times: np.ndarray, ends: np.ndarray, notes: list[str]) -> np.ndarray:
    gaps = ordering.gaps_in(times, ends)
    if gaps.any():
        notes.append(f"In {gaps.sum()} places the wait for the next row is unusually long. Episodes are cut there.")
    return gaps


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
