"""Whether an episode reached a terminal state or was merely cut off, where the log leaves that open."""

from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ding_ext.data.episodes.pieces import EPISODE, OPEN, STEP
from ding_ext.data.episodes.rows import Rows, Rules
from ding_ext.tree import leaves

#: Episodes are compared by this many of their last rows and this many others, and by features of up to this size.
_SAMPLE_EPISODES, _SAMPLE_ROWS, _LARGEST_FEATURE = 500, 4096, 2048
#: So many early stops are each compared with this many episodes that went on. Chance passes for a reason this often.
_SAMPLE_STOPS, _CONTROLS, _FALSE_ALARMS = 2000, 4, 0.002
#: A stop's controls are those of this many longer episodes that began nearest to it, and so share its age and date.
_CANDIDATES = 32
#: Fewer episodes than this say too little about their features.
FEW_EPISODES = 5
#: A flag that says `terminated` is believed. It gets a warning only at a length that is usual for a time limit.
_SHORTEST_SUSPECT = 20
#: Stops at one time are suspect if they are this share of the running episodes, and more than chance explains.
_MANY_AT_ONCE = 0.2
_SOME_OF_EACH = "If a column marks the true ends, pass --column terminated=NAME."


class Endings(NamedTuple):
    """(E,) flags, as a `Log` has them."""

    terminated: np.ndarray
    may_terminate: np.ndarray | None = None


def find(rows: Rows, starts: np.ndarray, unmarked: np.ndarray, rules: Rules, notes: list[str]) -> Endings:
    """`unmarked` has the episodes that end with no flag, and are not cut at an outage or the like."""
    last, lengths = starts[1:] - 1, np.diff(starts)
    found = rows.flag("terminated")[last]
    done = found & rows.flag(OPEN)[last] & ~(rows.flag(OPEN)[last - 1] & (lengths > 1))  # a goal's flags stay set
    if rules.time_limit is not None:
        found &= lengths < rules.time_limit
        done, unmarked = done & found, unmarked & (lengths < rules.time_limit)
    if rules.ends is not None:
        return Endings(np.where(done | unmarked, rules.ends == "terminated", found))
    if rules.literal:
        return Endings(found)
    at_limit = _at_time_limit(lengths) & (rules.time_limit is None)
    if (found & at_limit).sum() > 1 and not rows.marks_time_limits and not _shows_the_end(rows, starts, at_limit):
        count, limit = (found & at_limit).sum(), lengths.max()
        if (done & at_limit).any():
            found &= ~(done & at_limit)
            notes.append(
                f"{count:,} episodes are done after {limit} steps, and none is longer. `done` is set at a time limit "
                f"too, so they count as truncated, as with --time-limit {limit}. If nothing follows such an end, pass "
                "--ends terminated."
            )
        elif count >= 3 and limit >= _SHORTEST_SUSPECT:
            notes.append(
                f"{count:,} terminated episodes stop at exactly {limit} steps and none is longer. If that is a time "
                f"limit, pass time_limit={limit} (--time-limit {limit}), or values will be cut off there."
            )
    if "terminated" in rows.marks or len(lengths) < 2:
        return Endings(found)
    return _inferred(rows, starts, unmarked & at_limit, unmarked & ~at_limit, notes)


def _inferred(rows: Rows, starts: np.ndarray, longest: np.ndarray, shorter: np.ndarray, notes: list[str]) -> Endings:
    """For a log with no terminal flags."""
    found = np.zeros(len(longest), bool)
    for chosen in (longest | shorter, longest):
        is_many = EPISODE in rows.marks and chosen.sum() >= FEW_EPISODES
        if (is_many or pays_at_the_end(rows, starts, chosen)) and _shows_the_end(rows, starts, chosen):
            found |= chosen
    due, together = _by_the_calendar(rows, starts)
    in_doubt = shorter & ~found & due
    alone = in_doubt & ~together
    if pays_at_the_end(rows, starts, in_doubt):
        found |= in_doubt
    elif _stop_for_a_reason(rows, starts, alone):
        found |= alone
    in_doubt &= ~found
    is_open = in_doubt.sum() > 1 and (np.diff(starts)[in_doubt] < _SAMPLE_ROWS // 10).any()
    if is_open:
        notes.append(
            f"No flag says how episodes end, and {in_doubt.sum():,} stop early for no reason that the log shows. They "
            "count as merely cut off (--ends truncated). If nothing follows their ends, pass --ends terminated. "
            + _SOME_OF_EACH
        )
    if found.any():
        notes.append(
            f"No flag says how episodes end. {found.sum():,} count as terminated, as their last rows differ from "
            f"the others. If they were merely cut off, pass --ends truncated. {_SOME_OF_EACH}"
        )
    return Endings(found, in_doubt if is_open else None)


def _by_the_calendar(rows: Rows, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(E,) flags: whether an episode's next row was due when the log was taken; and whether so many of all ages stop
    at its time that one part of the log may have been taken then. Such last rows differ as their date does.

    Step numbers are a calendar too if episodes begin at different ones.
    """
    due, together = np.ones(len(starts) - 1, bool), np.zeros(len(starts) - 1, bool)
    if STEP not in rows.marks:
        return due, together
    first, last = (rows.marks[STEP][each].astype(np.float64) for each in (starts[:-1], starts[1:] - 1))
    waits = np.delete(np.diff(rows.marks[STEP]), starts[1:-1] - 1)
    wait = 0.99 * np.median(waits) if len(waits) else 0
    if is_staggered := np.ptp(np.quantile(first, [0.1, 0.9])) > wait:
        in_order = np.sort(last)
        earlier, ends = in_order.searchsorted(last - wait), in_order.searchsorted(last + wait, "right")
        running = np.sort(first).searchsorted(last + wait, "right") - earlier
        usual = running * 2 * len(last) / len(rows)  # the window spans two steps
        together = ends - earlier > np.maximum(_MANY_AT_ONCE * running, usual + 5 * np.sqrt(usual))
    return last + wait < last.max() if rows.has_clock or is_staggered else due, together


def _at_time_limit(lengths: np.ndarray) -> np.ndarray:
    """(E,) flags for the longest episodes, if they are more than the lengths just below would lead one to expect."""
    longest = int(lengths.max())
    width = max(longest // 4, 2)
    expected = ((lengths >= longest - width) & (lengths < longest)).sum() / width
    return (lengths == longest) & (longest > 1 and (lengths == longest).sum() > 1 + 4 * expected)


def pays_at_the_end(rows: Rows, starts: np.ndarray, chosen: np.ndarray) -> bool:
    """Say whether the reward jumps at these episodes' last rows: twice as far as elsewhere, and not by chance."""
    chosen = np.flatnonzero(chosen & (np.diff(starts) > 1))[:_SAMPLE_EPISODES]
    if len(chosen) < 2:
        return False
    recent = np.maximum(starts[chosen + 1, None] - np.arange(20, 0, -1), starts[chosen, None] - 1)
    inside = recent >= starts[chosen, None]
    jumps = np.abs(np.diff(rows.columns["reward"].take(recent.clip(0)).numpy().astype(np.float64) * inside))
    earlier = jumps[:, :-1][inside[:, 1:-1]]
    usual = max(earlier.mean(), jumps[:, -2].mean())
    chance = 4 * np.sqrt(np.mean(np.square(earlier - usual)) / len(chosen)) * (1 + 10 / len(earlier))
    return bool(jumps[:, -1].mean() - usual > max(usual, chance))


def _features(rows: Rows, places: np.ndarray) -> np.ndarray:
    columns = [each for each in leaves(rows.columns["obs"]).values() if np.prod(each.shape[1:]) <= _LARGEST_FEATURE]
    parts = [
        column.take(places).numpy().reshape(len(places), np.prod(column.shape[1:], dtype=int)) for column in columns
    ]
    return np.concatenate([np.zeros((len(places), 0)), *parts], axis=1)


def _inner_rows(starts: np.ndarray) -> np.ndarray:
    """A sample of the rows that end no episode."""
    sample = np.random.default_rng(0).integers(0, starts[-1], _SAMPLE_ROWS)
    return np.setdiff1d(np.append(sample, (starts[1:][:_SAMPLE_EPISODES] - 2).clip(0)), starts[1:] - 1)


def _shows_the_end(rows: Rows, starts: np.ndarray, chosen: np.ndarray) -> bool:
    """Say whether a feature has one value in these episodes' last rows and in no other, as a count of steps has.

    A day's weather is such a feature too, if all sites share it. So it must rise evenly, be a flag, or mark a payoff.
    """
    inner, last = _inner_rows(starts), starts[1:][chosen][:_SAMPLE_EPISODES] - 1
    ends, others = _features(rows, last), _features(rows, inner)
    shows = (ends == ends[0]).all(0) & (others != ends[0]).all(0)
    lengths = np.diff(starts) * chosen
    if shows.any() and lengths.max() > 2 and not pays_at_the_end(rows, starts, chosen):
        earlier, later = np.diff(_features(rows, starts[lengths.argmax() + 1] - np.array([3, 2, 1])), axis=0)
        shows &= np.isclose(earlier, later, rtol=1e-3) | (others == others[0]).all(0)
    return bool(len(inner) and shows.any())


def _measures(rows: Rows, typical: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A function from rows to what may tell them apart: their features, reward and action."""

    def column(name: str, places: np.ndarray) -> np.ndarray:
        return rows.columns[name].take(places).numpy().reshape(len(places), -1)

    def values(places: np.ndarray) -> np.ndarray:
        action = column("action", places)
        return np.hstack([_features(rows, places), column("reward", places), action, action[:, :1] == common])

    actions, counts = np.unique(column("action", typical)[:, 0], return_counts=True)
    common = actions[counts > max(len(typical) / 50, 10)]
    middle = np.median(np.nan_to_num(values(typical)), axis=0)
    # A pole falls to either side, so distances from the middle count as well as the values.
    return lambda places: np.hstack([found := values(places), np.abs(found - middle)])


def _stop_for_a_reason(rows: Rows, starts: np.ndarray, chosen: np.ndarray) -> bool:
    """Say whether these episodes' last rows differ, beyond chance, from the rows at the same step of longer ones.

    A slight difference counts. It shows that a policy may sway who stops, and bootstrapping would hide that cost.
    """
    lengths, random = np.diff(starts), np.random.default_rng(0)
    by_length = lengths.argsort()
    ended = random.permutation(np.flatnonzero(chosen & (lengths < lengths.max())))[:_SAMPLE_STOPS]
    if (count := len(ended)) < FEW_EPISODES:
        return False
    longer = lengths[by_length].searchsorted(lengths[ended], "right")
    began = rows.marks[STEP][starts[:-1]] if STEP in rows.marks else np.zeros(len(lengths))
    others = by_length[random.integers(longer, len(lengths), (_CANDIDATES, count))]
    others = np.take_along_axis(others, np.abs(began[others] - began[ended]).argsort(0, kind="stable")[:_CONTROLS], 0)
    last, going = (starts[episodes] + lengths[ended] - 1 for episodes in (ended, others))
    measure = _measures(rows, going[0])
    gaps = np.nan_to_num(measure(last) - sum(map(measure, going)) / _CONTROLS)
    # An episode that stands in for many is no further evidence.
    uses = np.bincount(others.ravel(), minlength=len(lengths)) / _CONTROLS - np.bincount(ended, minlength=len(lengths))
    effective = min((1 + 1 / _CONTROLS) * count**2 / np.square(uses).sum(), count)
    sigmas = min(NormalDist().inv_cdf(1 - _FALSE_ALARMS / 2 / gaps.shape[1]) * (1 + 5 / effective), 5)
    return bool((np.abs(gaps.mean(0)) > gaps.std(0) * sigmas / np.sqrt(effective)).any())
