"""Puts rows in order by their ids and steps, and marks the last row of each episode that those give."""

from dataclasses import replace
from typing import NoReturn

import numpy as np

from ding_ext.data.episodes import clock, copies
from ding_ext.data.episodes.log import rows_of
from ding_ext.data.episodes.pieces import END, ENDS, EPISODE, NO_ACTION, PADDED, STEP
from ding_ext.data.episodes.rows import FILE, LARGEST_COUNT, LAST, TIME, Rows, Rules, before, last_of, starts_of
from ding_ext.errors import DataError
from ding_ext.spec.labels import tidy

#: These names may as well be a temperature's or a duration's, so their values must look like steps.
_LOOSE_NAMES = ("t", "time", "date")
#: Marks of this module's own: the rows that may share an episode, and each row's place in the files.
_GROUP, _PLACE = "group", "place"


def put_in_order(rows: Rows, rules: Rules, notes: list[str]) -> None:
    """A step column that turns out to hold no steps is taken out of the marks."""
    marks = rows.marks
    if STEP in marks and _tells_when(rows, rules):
        marks[TIME] = marks[STEP].copy()
    if rules.bandit and "step" not in rules.mapped:  # its rows need no order
        marks.pop(STEP, None)
    if "final_obs" in rows.columns or (END in marks and EPISODE not in marks):  # the format keeps episodes in order
        marks.pop(STEP, None)
        marks.pop(EPISODE, None)
    if STEP in marks and not _holds_steps(rows, rules, notes):
        del marks[STEP]
    rows.spec = replace(rows.spec, timed=STEP in marks and (rows.spec.timed or _are_times(rows, rules)))
    if STEP in marks and rows.flag(*ENDS).all() and (rows.spec.timed or EPISODE not in marks):  # each row stands alone
        rows.keep(marks[STEP].argsort(kind="stable") if rows.spec.timed else np.arange(len(rows)))
        rows.marks[LAST] = np.ones(len(rows), bool)
    elif EPISODE in marks or STEP in marks:
        _Sorter(rows, rules, notes).sort()
    else:
        marks[LAST] = last_of(marks[FILE])


def _tells_when(rows: Rows, rules: Rules) -> bool:
    """Dates do. Plain numbers do only where each row stands alone, and by a loose name only if they are in order."""
    steps = rows.marks[STEP][~np.isnan(rows.marks[STEP])]
    if 2 * len(steps) <= len(rows):
        return False
    if np.abs(steps).max() > LARGEST_COUNT and (rows.spec.timed or steps.min() > LARGEST_COUNT):
        return True
    if not rows.flag(*ENDS).all() or 0 < len(rows.ids) < len(rows) or not np.ptp(steps):
        return False
    if "step" in rules.mapped or tidy(rules.names.get("step", "step")) not in (*_LOOSE_NAMES, "day"):
        return True
    fewer, more = sorted([(np.diff(steps) > 0).sum(), (np.diff(steps) < 0).sum()])
    return bool(10 * fewer <= more)


def _waits_when_sorted(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Within each id or file: the moves of the step in the file's order, its waits once sorted, and its least value."""
    groups, steps = rows.marks.get(EPISODE, rows.marks[FILE]), rows.marks[STEP]
    order = groups.argsort(kind="stable")
    order = order[~np.isnan(steps[order])]
    groups, steps = groups[order], steps[order]
    last = last_of(groups)
    moves = np.diff(steps)[~last[:-1]]
    steps = steps if (moves >= 0).all() else steps[np.lexsort((steps, groups))]
    return moves, np.diff(steps)[~last[:-1]], steps[starts_of(last)[:-1]]


def _holds_steps(rows: Rows, rules: Rules, notes: list[str]) -> bool:
    name, missing = rules.names.get("step", "step"), np.isnan(rows.marks[STEP])
    lacking = missing & ~rows.flag(NO_ACTION, PADDED)
    if "step" in rules.mapped:
        if lacking.any():
            raise DataError(f"Column {name} has no value at row {lacking.argmax()}.")
        return True
    if 2 * missing.sum() > len(missing):
        return False
    moves, waits, least = _waits_when_sorted(rows)
    if (len(waits) and not waits.any()) or not _look_like_steps(rows, name, moves, waits, least):
        return False
    falls = (moves < 0).mean() if len(moves) else 0
    if lacking.any() and falls > (0 if EPISODE in rows.marks else 0.25):
        raise DataError(
            f"Column {name} has no step or time at row {lacking.argmax()}, and the others are out of order. "
            f"Mend that cell, or if {name} does not order the rows, pass --column unused={name}."
        )
    if tidy(name) in _LOOSE_NAMES and not rows.spec.timed and falls > 0.25 and not rows.flag(*ENDS).any():
        notes.append(f"The rows are sorted by {name}. If it is no step or time, pass --column unused={name}.")
    return not lacking.any()


def _look_like_steps(rows: Rows, name: str, moves: np.ndarray, waits: np.ndarray, least: np.ndarray) -> bool:
    """A `timestep` with fractions may be the length of a step."""
    if tidy(name) not in _LOOSE_NAMES and (tidy(name) == "timestamp" or not (rows.marks[STEP] % 1 > 0).any()):
        return True
    rises, falls = (moves > 0).sum(), (moves < 0).sum()
    is_a_time = rows.spec.timed or least.min() > LARGEST_COUNT
    counts_up = 2 * np.isin(least, (0, 1, clock.usual(waits))).sum() > len(least)
    has_an_order = 10 * (waits == 0).sum() <= len(waits) or max(rises, falls) >= 2 * min(rises, falls)
    has_an_order |= EPISODE in rows.marks and (is_a_time or clock.are_even(waits))
    return bool(has_an_order and (counts_up or is_a_time or (not falls and clock.usual(waits) == 1)))


def _are_times(rows: Rows, rules: Rules) -> bool:
    """Numbers that mostly go up by one count steps."""
    if "step" not in rules.mapped and not np.nanmin(rows.marks[STEP]) > LARGEST_COUNT:
        return False
    waits = _waits_when_sorted(rows)[1]
    return bool((rows.marks[STEP] % 1 > 0).any() or 2 * (waits == 1).sum() < (waits != 0).sum())


class _Sorter:
    def __init__(self, rows: Rows, rules: Rules, notes: list[str]) -> None:
        self._rows, self._rules, self._notes = rows, rules, notes
        self._has_ids, self._mapped = EPISODE in rows.marks, "step" in rules.mapped
        #: Two rows may show the same time, but not the same count.
        self._is_clock = rows.has_clock

    def sort(self) -> None:
        rows, marks = self._rows, self._rows.marks
        one_series = self._mapped and rows.spec.timed
        marks[_GROUP] = marks[EPISODE] if self._has_ids else marks[FILE] * (not one_series)
        marks[_PLACE] = np.arange(len(rows))
        order = marks[_GROUP].argsort(kind="stable")
        if STEP in marks:
            rows.keep(order)
            self._by_steps()
        else:
            copies.drop(rows, order[~copies.of_whole_ids(rows, order)[order]], self._notes)
            rows.marks[LAST] = last_of(rows.marks[_GROUP])
        if self._has_ids:
            self._part_at_files()
            self._order_episodes()
        else:
            self._join_files()
        del rows.marks[_GROUP], rows.marks[_PLACE]

    def _by_steps(self) -> None:
        rows = self._rows
        self._turn_newest_first()
        groups, steps = rows.marks[_GROUP], rows.marks[STEP]
        last = last_of(groups)
        falls = ~last & np.append(np.diff(steps) <= 0, False)
        if not falls.any() or (not self._has_ids and not (falls & ~rows.flag(*ENDS)).any()):
            rows.marks[LAST] = last | falls
        elif not (self._sort_distinct() or self._keep_coarse_order() or self._part_at_restarts()):
            self._refuse()

    def _turn_newest_first(self) -> None:
        """Reverse the rows of each id in each file, if their steps mostly fall. A row with no step goes last."""
        rows = self._rows
        last = last_of(rows.marks[_GROUP], rows.marks[FILE])
        moves = np.diff(rows.marks[STEP])[~last[:-1]]
        if (moves < 0).sum() > (moves > 0).sum():
            starts = starts_of(last)
            rows.keep(np.repeat(starts[:-1] + starts[1:] - 1, np.diff(starts)) - np.arange(len(rows)))
        steps = rows.marks[STEP]
        if len(missing := np.flatnonzero(np.isnan(steps))):
            previous = np.maximum.accumulate(np.where(np.isnan(steps), 0, np.arange(len(steps))))[missing]
            steps[missing] = np.nanmax(steps) + 1 if self._has_ids else steps[previous] + 0.5

    def _copies(self, *keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Flags for the copies, and for the other rows that share these keys and their step with an earlier one."""
        keys = (*keys, self._rows.marks[STEP])
        order = np.lexsort(keys[::-1])
        shares = np.zeros(len(order), bool)
        shares[order] = ~np.roll(last_of(*(key[order] for key in keys)), 1)
        found = copies.at_one_step(self._rows, order, *keys) if shares.any() else shares
        return found, shares & ~found & ~self._rows.flag(NO_ACTION, PADDED)

    def _sort_distinct(self) -> bool:
        """Sort by step, if no two different rows of an id are at one."""
        rows = self._rows
        are_copies, _ = self._copies(rows.marks[_GROUP])
        if not self._has_ids and 4 * are_copies.sum() > 3 * len(rows):  # episodes that are alike
            return False
        kept = np.flatnonzero(~are_copies)
        groups, steps = rows.marks[_GROUP][kept], rows.marks[STEP][kept]
        last = last_of(groups)
        if self._is_clock and (np.diff(moved := clock.without_clock_changes(steps, last))[~last[:-1]] > 0).all():
            steps = moved
        # A row with no action holds an outcome, so it follows the decision whose step it shares.
        bare = rows.flag(NO_ACTION, PADDED)[kept]
        order = np.lexsort((bare, steps, groups))
        if (~last_of(groups[order], steps[order]) & ~before(bare[order])).any():
            return False
        falls = ~last & np.append(np.diff(steps) < 0, False)
        if not self._has_ids and not self._mapped and self._is_clock and 10 * falls.sum() < len(kept):
            order, last = np.arange(len(kept)), last | falls  # series that stand one below the other
        copies.drop(rows, kept[order], self._notes)
        rows.marks[LAST] = last
        return True

    def _keep_coarse_order(self) -> bool:
        """Rows that come unevenly may share a time, such as a date, if the file has them in order."""
        rows = self._rows
        last = last_of(rows.marks[_GROUP])
        waits = np.diff(rows.marks[STEP])[~(last | rows.flag(*ENDS) & (not self._has_ids))[:-1]]
        if not self._is_clock or (waits < 0).any():
            return False
        are_few = 4 * (waits == 0).sum() <= len(waits)
        if (are_few and clock.are_even(waits) and not self._rules.literal) or (self._mapped and not are_few):
            return False
        rows.marks[LAST] = last
        return True

    def _part_at_restarts(self) -> bool:
        """An id is used again where its steps start again, in another file or further down."""
        rows = self._rows
        are_copies, clashes = self._copies(rows.marks[_GROUP], rows.marks[FILE])
        by_file = not clashes.any()
        if by_file:
            order = np.lexsort((rows.marks[STEP], rows.marks[FILE], rows.marks[_GROUP]))
        else:
            order = np.arange(len(rows))
            are_copies = copies.at_one_step(rows, order, rows.marks[_GROUP], rows.marks[STEP])
            are_copies &= ~np.roll(rows.flag(*ENDS), 1)
        order = order[~are_copies[order]]
        groups, steps = rows.marks[_GROUP][order], rows.marks[STEP][order]
        shared = (np.diff(steps) == 0) & rows.flag(NO_ACTION, PADDED)[order][1:]
        last = last_of(groups) | np.append((np.diff(steps) <= 0) & ~shared, False)
        starts = starts_of(last)
        again = np.diff(groups[starts[:-1]]) == 0
        lone = (np.diff(starts) == 1) & ~rows.flag(*ENDS)[order][starts[:-1]]
        if self._has_ids:
            start_alike = (np.diff(steps[starts[:-1]]) == 0)[again].all() and 2 * lone.sum() < again.sum()
            sound = start_alike or (by_file and 10 * self._copies(rows.marks[_GROUP])[1].sum() > len(rows))
        else:
            sound = by_file or 4 * lone.sum() < len(lone)
        if not sound and not self._has_ids and not self._mapped and "next_obs" in rows.columns:
            rows.keep(rows.marks[_PLACE].argsort())  # shuffled transitions, each of which is whole
            rows.marks[LAST] = last_of(rows.marks[FILE])
            del rows.marks[STEP]
            return True
        if sound and self._has_ids and not by_file and not rows.flag(*ENDS).any():
            self._notes.append(
                f"The steps of an id start again in {again.sum():,} places, and each begins an episode. If they count "
                "within a day, name both columns: --column step=DATE,STEP."
            )
        if sound:
            copies.drop(rows, order, self._notes)
            rows.marks[LAST] = last
        return bool(sound)

    def _refuse(self) -> NoReturn:
        rows, name = self._rows, self._rules.names.get("step", "step")
        groups, steps, places = rows.marks[_GROUP], rows.marks[STEP], rows.marks[_PLACE]
        row = int(self._copies(groups)[1].argmax())
        first = places[(groups == groups[row]) & (steps == steps[row])].min()
        whose = f" of episode {rows.ids[groups[row]]}" if self._has_ids else ""
        advice = "If these are local times, give their zone. " if self._is_clock else ""
        advice += "" if self._mapped else f"If {name} does not order the rows, pass --column unused={name}. "
        raise DataError(
            f"Rows {first} and {places[row]}{whose} differ, and have the same {'time' if self._is_clock else 'step'} "
            f"in column {name}, so their order is not known. Remove the wrong one. {advice}"
            "If the rows are of several environments or sites, name the columns that tell: --column episode=A,B."
        )

    def _part_at_files(self) -> None:
        """Some loggers let an episode run across files, and others count from 0 again in each."""
        rows, marks = self._rows, self._rows.marks
        borders = np.flatnonzero(last_of(marks[FILE]) & ~marks[LAST] & ~before(rows.flag(NO_ACTION, PADDED)))
        if not len(borders):
            return
        ends = rows.flag(*ENDS)
        count_again = 2 * (ends[borders] & ~ends[borders + 1]).sum() > len(borders)
        if STEP in marks:
            parted = ends[borders] & count_again
        elif "next_obs" in rows.columns:
            parted = ends[borders] | rows.breaks_at(borders)
        elif not count_again and (ends.any() or not _are_counted(rows)) and not self._rules.literal:
            parted = np.zeros(len(borders), bool)
        else:
            # An id that ends one file and begins the next goes on, unless it began the first too.
            opens = np.flatnonzero(np.roll(last_of(np.sort(marks[FILE])), 1))
            firsts = marks[_GROUP][marks[_PLACE].argsort()[opens]]
            began = firsts[np.unique(marks[FILE]).searchsorted(marks[FILE][borders])] == marks[_GROUP][borders]
            parted = ends[borders] | began | (np.diff(marks[_PLACE])[borders] != 1)
            if parted.any() and not ends.any():
                self._notes.append(
                    "The same episode ids stand in several files, and count as different episodes. "
                    "If those go on from file to file, name the column of their steps: --column step=NAME."
                )
        marks[LAST][borders[parted]] = True

    def _order_episodes(self) -> None:
        """By their ids, so that the order of rows does not count. Plain numbers keep the order of first appearance."""
        rows = self._rows
        starts = starts_of(rows.marks[LAST])
        order = np.minimum.reduceat(rows.marks[_PLACE], starts[:-1]).argsort()
        if rows.rank_ids is not None and (not rows.spec.is_plain or (rows.spec.timed and self._mapped)):
            order = order[rows.rank_ids()[rows.marks[_GROUP][starts[order]]].argsort(kind="stable")]
        rows.keep(rows_of(starts[order], np.diff(starts)[order]))

    def _join_files(self) -> None:
        """With no ids, an episode runs on into another file where its steps do."""
        rows = self._rows
        if STEP not in rows.marks or not rows.marks[_GROUP].any():
            return
        starts = starts_of(last_of(rows.marks[_GROUP]))
        lows, highs = (extreme.reduceat(rows.marks[STEP], starts[:-1]) for extreme in (np.minimum, np.maximum))
        order = lows.argsort()
        if (lows[order][1:] > highs[order][:-1]).all():
            rows.keep(rows_of(starts[order], np.diff(starts)[order]))
        marks = rows.marks
        waits = clock.working_waits(marks[STEP], self._is_clock)
        usual = clock.usual(waits[~marks[LAST][:-1]]) or clock.usual(waits)
        marks[LAST][:-1] &= ~(last_of(marks[_GROUP])[:-1] & (waits > 0) & (waits <= 1.5 * usual))


def _are_counted(rows: Rows) -> bool:
    """Say whether the ids count up from 0 or 1, as those of a logger that starts afresh do."""
    return all(str(each).isdecimal() for each in rows.ids) and min(int(str(each)) for each in rows.ids) <= 1
