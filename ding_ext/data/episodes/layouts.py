"""Rows that are no decisions: padding, a first row that holds only the start, and a last that holds the outcome."""

from dataclasses import replace

import numpy as np

from ding_ext.data.episodes.columns import Chained, Reordered, Stored
from ding_ext.data.episodes.pieces import (
    END,
    ENDS,
    EPISODE,
    FIRST,
    NO_ACTION,
    NO_DISCOUNT,
    NO_NEXT,
    NO_OBS,
    OPEN,
    PADDED,
    STEP,
)
from ding_ext.data.episodes.rows import LAST, POSITION, Rows, Rules, after, before, last_of, starts_of
from ding_ext.errors import DataError, SettingError
from ding_ext.spec.labels import tidy
from ding_ext.spec.objective import LIMITED
from ding_ext.tree import map_tree

#: The columns that belong to a decision, and not to the observation beside it.
_OF_A_DECISION = ("action", "reward", "action_logp", "weight")
#: A mark: whether the row after this one held the observation that it led to.
FINAL = "final observation"
#: With fewer rewards, one may equal the sum of the others by chance.
_FEWEST_SUMMED = 10
#: A larger share of a bandit log's rows with a reward and no action are more likely to be an action of their own.
_MOST_UNLOGGED = 0.02


def drop_rows_of_no_decision(rows: Rows, rules: Rules, notes: list[str]) -> None:
    """A spreadsheet's total; and where each row stands alone, one with no action, which is no other row's outcome."""
    if not (bare := rows.flag(NO_ACTION)).any() or bare.all():
        return
    rewards = rows.rewards.astype(np.float64)
    is_total = bare & rows.flag(NO_OBS) & np.isclose(rewards, rewards[~bare].sum(), rtol=1e-4, atol=0)
    if is_total.any() and np.count_nonzero(rewards[~bare]) >= _FEWEST_SUMMED and rewards[is_total].all():
        notes.append(f"Row {is_total.argmax()} holds the total of the others, and is left out.")
        rows.keep(np.flatnonzero(~is_total))
        bare, rewards = bare[~is_total], rewards[~is_total]
    if not bare.any() or not (rules.bandit or (EPISODE not in rows.marks and rows.flag(*ENDS).all())):
        return
    found = f"{bare.sum():,} rows have no action, first at row {bare.argmax()}"
    advice = "If an empty cell means that nothing was done, write a label there, such as none."
    if (bare & (rewards != 0)).mean() > _MOST_UNLOGGED:
        raise DataError(f"{found}, and many of them a reward. {advice} Otherwise remove those rows.")
    notes.append(f"{found}, and are left out. {advice}")
    rows.lost_reward += float(np.abs(rewards[bare]).sum())
    rows.keep(np.flatnonzero(~bare))


def move_flags_of_whole_episodes(rows: Rows, rules: Rules, notes: list[str]) -> None:
    """A flag that never changes within an id says how its episode ended, and so belongs to the last row."""
    last, everywhere = rows.marks[LAST], rows.flag(*ENDS).all()
    if EPISODE not in rows.marks or rules.literal or last.all() or (everywhere and STEP not in rows.marks):
        return
    if everywhere:
        notes.append(
            "Every row has an end flag, so the ids decide. If each row is a decision of its own, pass --bandit."
        )
    for name in rows.marks.keys() & {"terminated", "truncated", OPEN}:
        if (last_of(rows.marks[name]) <= last).all():
            rows.marks[name] = rows.marks[name] & last


def drop_padding(rows: Rows, notes: list[str]) -> None:
    """Drop the rows after an end flag, if the flag stays set to the episode's last row and nothing more happens."""
    ends = rows.flag("terminated", "truncated") if "terminated" in rows.marks else rows.flag("truncated", NO_DISCOUNT)
    if END in rows.marks or ends.all() or not (ends & before(ends)).any():
        return
    last = rows.marks[LAST].copy()
    if EPISODE not in rows.marks:  # then only the one length of the padded episodes shows where they start
        length = np.gcd.reduce(np.flatnonzero((ends & ~before(ends)) | last) + 1)
        last[length - 1 :: length] = True
        if length < 3 or last.sum() < 3:
            return
    bare = rows.flag(NO_ACTION, PADDED)
    is_padding = after(ends & ~last) & ~(bare & ~after(bare))  # an outcome's row may follow the flag
    places = np.flatnonzero(is_padding & ~bare)
    if not is_padding.any() or not (ends | bare)[is_padding].all():
        return
    is_filler = (rows.same(places, others, ["action"]).all() for others in (places - 1, np.roll(places, 1)))
    if not rows.rewards[places].any() or any(is_filler):
        notes.append(f"{is_padding.sum():,} rows only pad their episodes after an end flag, and are left out.")
        rows.marks[LAST] = last
        rows.keep(np.flatnonzero(~is_padding))


def shift_if_rows_hold_what_led_to_them(rows: Rows, rules: Rules, notes: list[str]) -> None:
    """Where episodes begin with a row that has no action, each row's action and reward belong to the row before."""
    has_next = not rows.columns.keys().isdisjoint(("next_obs", "final_obs"))
    if has_next and rules.lagged:
        raise SettingError("This log has next observations, so its rows are whole transitions. Leave out --lagged.")
    if has_next or rules.lagged is False:
        return
    last = rows.marks[LAST] | rows.flag(END) | before(rows.flag(FIRST))
    if rules.lagged and EPISODE not in rows.marks:
        last |= rows.flag(*ENDS)
    first, bare = np.roll(last, 1), rows.flag(NO_ACTION)
    longer = first & ~last
    if not rules.lagged:
        if 2 * (bare & longer & ~before(bare)).sum() <= longer.sum() and not _begin_with_zeros(
            rows, rules, first, last
        ):
            _suspect_a_placeholder(rows, first, notes)
            return
        notes.append(
            "An episode's first row has no action, so each row is read as holding the action and the reward that led "
            "to it (--lagged). If they follow the row's observation, pass --not-lagged."
        )
    rows.lost_reward += float(np.abs(rows.rewards[first]).sum())
    following = np.roll(np.arange(len(rows)), -1)
    rows.spec = rows.spec.with_objective(moved=True)
    for name in rows.columns.keys() & {*_OF_A_DECISION, *[LIMITED] * bool(rows.spec.objective.limits)}:
        rows.columns[name] = Reordered(rows.columns[name], following)
    rows.marks[NO_ACTION] = last | before(bare)
    rows.history = replace(rows.history, lagged=True)
    rows.columns["reward"] = Stored(np.where(last, np.float32(0), rows.rewards))
    rows.marks.pop(PADDED, None)


def _suspect_a_placeholder(rows: Rows, first: np.ndarray, notes: list[str]) -> None:
    places = np.flatnonzero(first)
    if 5 <= len(places) < len(rows) / 2 and not rows.columns["reward"].take(places).any():
        sample = np.random.default_rng(0).integers(0, len(rows), 2048)
        actions, others = (rows.columns["action"].take(each).reshape(len(each), -1) for each in (places, sample))
        if (actions == actions[0]).all() and (others == actions[0]).all(1).numpy().tolist() == first[sample].tolist():
            notes.append(
                "Every episode begins with no reward, and with an action that no other row has. If that only marks the "
                "start, and each row holds what led to it, pass --lagged. Otherwise pass --not-lagged."
            )


def _begin_with_zeros(rows: Rows, rules: Rules, first: np.ndarray, last: np.ndarray) -> bool:
    """Dreamer writes zeros for the first row's action and reward, beside `is_first`; DrQ does beside `discount`."""
    is_marked = tidy(rules.names.get("is_first", "")) == "is_first"
    if not (is_marked or NO_DISCOUNT in rows.marks):
        return False
    zeros = ~rows.columns["action"].span(slice(None)).reshape(len(rows), -1).any(1) & (rows.rewards == 0)
    if not zeros[first].all() or zeros[last].all():
        return False
    return bool(zeros[~first].mean() ** (first.sum() if is_marked else 1) < 0.01)  # unlikely to be chance


def fill_in_next_observations(rows: Rows, last: np.ndarray) -> None:
    """A row that lacks one gets the following row's observation, or its own if it is an episode's last."""
    places = np.arange(len(rows))
    order = np.where(rows.marks[NO_NEXT], len(rows) + places + ~last, places)
    pair = rows.columns["next_obs"], rows.columns["obs"]
    rows.columns["next_obs"] = map_tree(lambda *both: Reordered(Chained(both), order), *pair)


def fold_rows_with_no_action(rows: Rows, notes: list[str]) -> None:
    """Such a row is the observation that the decision before it led to. Its flags and its reward go to that decision.

    Inside an episode, a row with an observation and no action is a decision that was not logged, and cuts it.
    """
    bare, places = rows.flag(NO_ACTION, PADDED), np.arange(len(rows))
    if bare.all():
        raise DataError("No row has an action.")
    last = rows.marks[LAST] | rows.flag(END) | before(rows.flag(FIRST))
    starts = starts_of(last)
    decision = np.maximum.accumulate(np.where(bare, -1, places))
    is_owned = bare & (decision >= np.repeat(starts[:-1], np.diff(starts)))
    is_final = is_owned & ~rows.flag(NO_OBS) & (decision == places - 1)
    ends = rows.flag(*ENDS)
    is_inner = is_final & (decision[np.repeat(starts[1:] - 1, np.diff(starts))] > places) & ~(ends | after(ends))
    is_unlogged = is_inner if EPISODE in rows.marks else np.zeros_like(bare)
    is_outcome = is_owned & ~is_unlogged & ~(rows.flag(PADDED) & ~rows.flag(NO_ACTION))
    rewards = rows.rewards
    lost = float(np.abs(rewards[bare & ~is_outcome]).sum())
    if is_unlogged.any():
        notes.append(f"{is_unlogged.sum():,} rows inside episodes have no action. Episodes are cut there.")
        is_first = ~bare & ~after(~last & ~ends & (~bare | is_owned & ~after(ends)))
        rows.marks.setdefault(POSITION, places - np.maximum.accumulate(np.where(is_first, places, 0)))
    if lost:
        kind = "`is_last` rows" if PADDED in rows.marks else "rows with no action"
        notes.append(f"Some {kind} have a reward, {lost:,.6g} in all, which is of no logged decision and is left out.")
    rows.lost_reward += lost
    outcomes = np.bincount(decision[is_outcome], rewards[is_outcome], len(rows))
    rows.columns["reward"] = Stored(np.where(outcomes != 0, rewards + outcomes, rewards).astype(np.float32))
    rows.spec = rows.spec.with_objective(moved=rows.spec.objective.moved or bool(outcomes.any()))
    if rows.spec.objective.limits:
        limited = rows.columns[LIMITED].span(slice(None)).copy()
        np.add.at(limited, decision[is_outcome], limited[is_outcome])
        rows.columns[LIMITED] = Stored(limited)
    for name in rows.marks.keys() & {*ENDS, OPEN, NO_DISCOUNT}:
        rows.marks[name][decision[is_owned & rows.marks[name]]] = True
    if EPISODE not in rows.marks:
        last |= is_inner
    rows.marks[FINAL] = before(is_final)
    rows.marks[LAST] = last
    rows.keep(np.flatnonzero(~bare))
