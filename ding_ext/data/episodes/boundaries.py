"""Cuts a log's rows into episodes. The evidence counts in this order, and a weaker kind never overrules a stronger:

1. what the user has said;
2. ids and steps, or the format's own episodes;
3. flags;
4. what can be inferred from next observations, waits, features and rewards.

A terminal flag says that nothing follows a transition's reward. It also ends the episode, unless the log marks the
episode's end apart and goes on past the flag, as a maze does that flags every step at its goal.
"""

from dataclasses import replace

import numpy as np

from ding_ext.data.episodes import clock, copies, endings, layouts
from ding_ext.data.episodes.collector import whole_if_possible
from ding_ext.data.episodes.columns import Following, Reordered, Stored
from ding_ext.data.episodes.layouts import FINAL
from ding_ext.data.episodes.log import Log, breaks, rows_of
from ding_ext.data.episodes.ordering import put_in_order
from ding_ext.data.episodes.pieces import END, ENDS, EPISODE, FIRST, NO_ACTION, NO_DISCOUNT, NO_NEXT, OPEN, PADDED, STEP
from ding_ext.data.episodes.rows import LAST, POSITION, TIME, Rows, Rules, before, starts_of
from ding_ext.errors import DataError
from ding_ext.spec.spec import MASK, NEXT_MASK
from ding_ext.tree import Tree, map_tree

_SAMPLE = 2048
#: With no end flags, ids that have this many rows on average are those of endless series.
_ENDLESS_ROWS = 100
#: The roles that may have set each flag.
_ROLES = {
    "terminated": ("terminated", "not_terminal", "done"),
    "truncated": ("truncated", "done"),
    END: ("is_last",),
    FIRST: ("is_first",),
}
#: A mark: where each row stood before those with no action were taken out.
_PLACE = "place among all rows"


def cut(rows: Rows, rules: Rules, notes: list[str]) -> Log:
    """Add to `notes` whatever had to be assumed. `rows` is used up."""
    if rules.from_files:
        layouts.drop_rows_of_no_decision(rows, rules, notes)
        copies.drop_repeated_export(rows, notes)
    if rules.names and "final_obs" not in rows.columns:
        copies.drop_overlaps_of_files(rows, notes)
    put_in_order(rows, rules, notes)
    if rules.from_files:
        layouts.move_flags_of_whole_episodes(rows, rules, notes)
        layouts.drop_padding(rows, notes)
        layouts.shift_if_rows_hold_what_led_to_them(rows, rules, notes)
    every_row = dict(rows.columns)
    if rows.flag(NO_ACTION, PADDED).any():
        rows.marks[_PLACE] = np.arange(len(rows))
        layouts.fold_rows_with_no_action(rows, notes)
    _take_discount_as_flags(rows, rules, notes)
    flagged = _flagged_ends(rows, rules, notes)
    ends = rows.marks[LAST] | flagged | before(rows.flag(FIRST))
    if NO_NEXT in rows.marks:
        layouts.fill_in_next_observations(rows, ends)
    ends |= _unflagged_resets(rows, ends, rules, notes)
    unmarked = ends & ~flagged
    ends |= rows.flag(FINAL) | _outages(rows, ends, flagged, rules, notes)
    if rules.time_limit is not None and "final_obs" not in rows.columns:
        ends = _end_at_limit(ends, rules.time_limit)
    starts = starts_of(ends)
    is_open = unmarked | (rows.flag(END) & ~rows.flag("terminated", "truncated"))
    terminated, may_terminate = endings.find(rows, starts, is_open[ends], rules, notes)
    sizes = _add_next_observations(rows, every_row, starts, terminated, rules)
    if not sizes.any():
        raise DataError(
            "There are no transitions: every episode is one truncated step with no next observation. "
            "If each row is a decision of its own, pass bandit=True (--bandit)."
        )
    if rows.untyped:
        rows.columns["action"] = whole_if_possible(rows.columns["action"])
    log = Log.of(rows.columns, starts, sizes, terminated, np.flatnonzero(rows.flag("terminated") & ~ends))
    log = replace(log, spec=rows.spec, lost_reward=rows.lost_reward, times=rows.marks.get(TIME))
    if log.times is None and STEP in rows.marks and np.ptp(rows.marks[STEP][starts[:-1]]) > 0:
        log = replace(log, numbers=rows.marks[STEP].astype(np.float64))
    log = replace(log, offsets=_offsets(rows, starts, flagged), ids=_ids(rows, starts, rules))
    return replace(log, may_terminate=may_terminate)


def _offsets(rows: Rows, starts: np.ndarray, flagged: np.ndarray) -> np.ndarray | None:
    """An endless series may as well begin after each cut."""
    if POSITION not in rows.marks or not (offsets := rows.marks[POSITION][starts[:-1]].astype(np.int64)).any():
        return None
    episodes, ended = (offsets == 0).sum(), (rows.flag("terminated") | flagged & ~rows.flag(FINAL)).sum()
    return None if len(rows) >= _ENDLESS_ROWS * episodes and 2 * ended < episodes else offsets


def _ids(rows: Rows, starts: np.ndarray, rules: Rules) -> np.ndarray | None:
    if EPISODE not in rows.marks or "episode" not in rules.names or not rules.from_files:
        return None
    return np.fromiter(rows.ids, object)[rows.marks[EPISODE][starts[:-1]]]


def _take_discount_as_flags(rows: Rows, rules: Rules, notes: list[str]) -> None:
    """A column such as `discount` may as well be a shop's. It counts only if its zeros lie where episodes end."""
    if NO_DISCOUNT not in rows.marks:
        return
    zeros, ends = rows.marks[NO_DISCOUNT], rows.flag(LAST, *ENDS) | before(rows.flag(FIRST))
    has_other_ends = EPISODE in rows.marks or ends[:-1].any()
    if rules.literal or ((zeros & ~ends).any() if has_other_ends else not 0 < zeros.mean() <= 0.5):
        del rows.marks[NO_DISCOUNT]
        return
    if not has_other_ends:
        name = rules.names["discount"]
        notes.append(f"Episodes terminate where {name} is 0. If it means something else, pass --column unused={name}.")
    rows.marks["truncated"] = rows.flag("terminated", "truncated") & ~zeros
    rows.marks["terminated"], rows.marks_time_limits = zeros, True
    rows.marks.pop(OPEN, None)


def _flagged_ends(rows: Rows, rules: Rules, notes: list[str]) -> np.ndarray:
    """(N,) the rows at which a flag ends the episode."""
    has_ids, last = EPISODE in rows.marks, rows.marks[LAST]
    marked = rows.flag("truncated", END)
    flagged = marked if END in rows.marks else marked | rows.flag("terminated")
    is_bounded = has_ids or marked.any() or FIRST in rows.marks
    if is_bounded and _flags_stay_set(rows, flagged, bounds := marked | last | before(rows.flag(FIRST))):
        notes.append(
            f"{(flagged & ~bounds).sum():,} terminal flags come in runs inside episodes, as at a goal. "
            "They stay terminal transitions, and end no episode."
        )
        flagged = flagged & bounds
    if has_ids and not rules.literal and not flagged.all():
        _require_agreement_with_ids(rows, (flagged | before(rows.flag(FIRST))) & ~last, rules)
    unfinished = int((last & ~flagged & ~rows.flag(FINAL)).sum())
    if unfinished and not has_ids and FIRST not in rows.marks and not rows.spec.timed and flagged.any():
        which = "The last episode has" if unfinished == 1 else f"{unfinished:,} episodes have"
        notes.append(f"{which} no end flag, and count{'s' * (unfinished == 1)} as truncated.")
    return flagged


def _require_agreement_with_ids(rows: Rows, inner: np.ndarray, rules: Rules) -> None:
    """A flag that was taken by its name alone may not end an episode that its id goes on with."""
    for flag, roles in _ROLES.items():
        role = next((each for each in roles if each in rules.names), None)
        wrong = inner & (before(rows.flag(flag)) if flag == FIRST else rows.flag(flag))
        if role is not None and role not in rules.mapped and wrong.any():
            name, episode = rules.names[role], rows.ids[rows.marks[EPISODE][wrong.argmax()]]
            order = "" if STEP in rows.marks else " If the rows are out of order, pass --column step=NAME."
            raise DataError(
                f"Column {name} is set inside episodes, in {wrong.sum():,} rows, first in episode {episode}. If it "
                f"does end them, as where one id has many episodes, pass --column {role}={name}. "
                f"If it means something else, pass --column unused={name}.{order}"
            )


def _flags_stay_set(rows: Rows, ends: np.ndarray, marked: np.ndarray) -> bool:
    """Say whether the terminal flags between marked ends belong to states that an episode stays in.

    Episodes of one step also give flags in a row. There a flag is no likelier after a flag than after any other step,
    the observations jump, and a time limit is counted from the last flag.
    """
    inner, following, has_next = ends & ~marked, np.roll(ends, -1), "next_obs" in rows.columns
    if (inner & following).sum() < (2 if has_next else 5) or ends.all():
        return False
    if following[inner].mean() < max(0.5, 2 * (following & ~ends & ~marked).sum() / (~ends).sum()):
        return False
    if has_next:
        return bool(rows.breaks_at(np.flatnonzero(inner)).mean() < 0.1)
    last_rows = np.flatnonzero(ends | marked)
    lengths, after_a_flag = np.diff(last_rows, prepend=-1), np.roll(inner[last_rows], 1) & marked[last_rows]
    timed_out = after_a_flag & (lengths == lengths.max())
    return bool(timed_out.sum() < max(after_a_flag.sum() / 2, 1) or (lengths == lengths.max()).sum() < 2)


def _unflagged_resets(rows: Rows, ends: np.ndarray, rules: Rules, notes: list[str]) -> np.ndarray:
    """Where the next observation is not the following row's, in a log that does not say what its episodes are."""
    none = np.zeros_like(ends)
    if "next_obs" not in rows.columns:
        return none
    sample = np.unique(np.linspace(0, len(ends) - 1, _SAMPLE).astype(np.int64))
    are_known = (END in rows.marks or "episode" in rules.names) and not rules.literal
    # A spot check halves the time to load a file that marks its time limits.
    if (rows.marks_time_limits or are_known) and not rows.breaks_at(sample[~ends[sample]]).any():
        return none
    resets = breaks(rows.columns["obs"], rows.columns["next_obs"]) & ~ends
    count, inner = int(resets.sum()), int((~ends).sum())
    if are_known or (2 * count > inner and ends[:-1].any()):
        notes.append(
            f"In {count:,} of {inner:,} rows next_obs is not the following row's obs. If rows are missing or shuffled, "
            "single transitions are still right, but returns, n-step targets, frame stacks and windows are not."
        )
        return none
    if count:
        notes.append(
            f"{count:,} episodes end with no flag, where next_obs is not the following row's obs "
            f"(first at row {resets.argmax()})."
        )
    return resets


def _outages(rows: Rows, ends: np.ndarray, flagged: np.ndarray, rules: Rules, notes: list[str]) -> np.ndarray:
    """Where an endless log falls silent. An episode's id or flags outrank a gap in its steps."""
    is_long = EPISODE not in rows.marks or len(rows) >= _ENDLESS_ROWS * ends.sum()
    if STEP not in rows.marks:
        return np.zeros_like(ends)
    if not (rules.literal or (is_long and 2 * flagged.sum() < ends.sum())):
        rises = np.diff(rows.marks[STEP])[~ends[:-1]]
        if not rows.spec.timed and 0 < 10 * (skips := int((rises > 1).sum())) < len(rises):
            notes.append(f"The step number skips in {skips:,} places. Rows may be missing there; episodes stay whole.")
        return np.zeros_like(ends)
    waits = clock.working_waits(rows.marks[STEP], rows.has_clock and not rules.literal)
    found = np.append(clock.outages(waits, ~ends[:-1], spare_routine=not rules.literal), False)
    if len(inner := np.diff(rows.marks[STEP])[~(ends | found)[:-1]]):
        rows.history = replace(rows.history, longest_wait=max(float(inner.max()), 2 * clock.usual(inner)))
    if found.any():
        notes.append(f"In {found.sum():,} places the wait for the next row is unusually long. Episodes are cut there.")
    return found


def _end_at_limit(ends: np.ndarray, time_limit: int) -> np.ndarray:
    lengths = np.diff(np.flatnonzero(ends), prepend=-1)
    step_in_episode = rows_of(np.zeros_like(lengths), lengths)
    return ends | (step_in_episode % time_limit == time_limit - 1)


def _add_next_observations(
    rows: Rows, every_row: dict[str, Tree], starts: np.ndarray, terminated: np.ndarray, rules: Rules
) -> np.ndarray:
    """Return the number of transitions in each episode."""
    final, last = rows.columns.pop("final_obs", None), starts[1:] - 1
    columns = rows.columns = rows.settled(rows.columns)
    if "next_obs" in columns:
        if MASK in columns and NEXT_MASK not in columns and len(columns[MASK].shape) == 2:
            unknown = breaks(columns["obs"], columns["next_obs"])
            unknown[last] = True
            columns[NEXT_MASK] = Stored(np.maximum(np.roll(columns[MASK].span(slice(None)), -1, 0), unknown[:, None]))
        known = ~rows.flag(NO_NEXT)[last]
    else:
        known = rows.flag(FINAL)[last] | (final is not None)
        if FINAL in rows.marks:
            places = rows.marks[_PLACE][last] + known
            final = rows.settled(map_tree(lambda obs: Reordered(obs, places), every_row["obs"]))
            if MASK in columns:
                columns[NEXT_MASK] = Following(columns[MASK], rows.settled(Reordered(every_row[MASK], places)), starts)
        finals = [] if final is None else [final]
        columns["next_obs"] = map_tree(lambda obs, last=None: Following(obs, last, starts), columns["obs"], *finals)
    # Where a truncated episode's last step led is not known, so it makes no transition, unless its reward cannot be
    # spared: it was flagged `done`, or is a payoff. Then its own observation stands in for the next.
    unknown = ~(terminated | known)
    if not rules.literal:
        unknown &= ~(rows.flag(OPEN)[last] & (rules.time_limit is None))
        is_paid = unknown.sum() >= endings.FEW_EPISODES and bool(columns["reward"].take(last[unknown]).any())
        unknown &= not (is_paid and endings.pays_at_the_end(rows, starts, unknown))
    return np.diff(starts) - unknown
