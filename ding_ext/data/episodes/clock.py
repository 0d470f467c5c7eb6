"""The waits between a log's rows: which are usual, which are outages, and which are a change of the clocks."""

import numpy as np

_HOUR, _DAY = 3600, 86_400
#: Seconds between these are taken for dates.
_FIRST_DATE, _LAST_DATE = 1e8, 1e10
#: A wait that makes up this share of all, as nights or weekends do, is routine.
_ROUTINE_SHARE = 0.02


def usual(waits: np.ndarray) -> float:
    positive = waits[waits > 0]
    return float(np.quantile(positive, 0.5, method="lower")) if len(positive) else 0.0


def are_even(waits: np.ndarray) -> bool:
    """Say whether most of the waits that are above 0 are the same."""
    positive = waits[waits > 0]
    return bool(2 * np.isclose(positive, usual(waits), rtol=0.01).sum() >= max(len(positive), 1))


def without_clock_changes(seconds: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Local times in the order of their logging, with the hour that autumn repeats moved after its first pass."""
    waits = np.diff(seconds)
    back = np.flatnonzero((waits <= 0) & (waits > -_HOUR) & ~last[:-1]) + 1
    back = back[(seconds[back] > _FIRST_DATE) & (seconds[back] < _LAST_DATE)]
    back = back[_may_change(seconds[back])]
    episodes = np.cumsum(np.append(0, last[:-1]))
    if ((np.diff(seconds[back]) < _DAY) & (np.diff(episodes[back]) == 0)).any():  # the clocks go back once a night
        return seconds
    changes = np.bincount(back, minlength=len(seconds)).cumsum()
    return seconds + _HOUR * (changes - changes[episodes.searchsorted(episodes)])


def _may_change(seconds: np.ndarray) -> np.ndarray:
    """Clocks change in the small hours of a Sunday, in spring or in autumn."""
    months = seconds.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64) % 12 + 1
    return (seconds // _DAY % 7 == 3) & (seconds % _DAY < 4 * _HOUR) & np.isin(months, (3, 4, 9, 10, 11))


def working_waits(steps: np.ndarray, are_dates: bool) -> np.ndarray:
    """(N - 1,) the waits, without the hour that spring skips, and without weekends if no row falls on one."""
    waits = np.diff(steps)
    if not are_dates or not _FIRST_DATE < steps.min() <= steps.max() < _LAST_DATE:
        return waits
    waits = waits - _HOUR * ((waits > _HOUR) & _may_change(steps[1:]))
    days = (steps // _DAY).astype("datetime64[D]")
    if np.is_busday(days).all():
        waits = waits - _DAY * (np.diff(days).astype(np.int64) - np.busday_count(days[:-1], days[1:]))
    return waits


def outages(waits: np.ndarray, inner: np.ndarray, spare_routine: bool = True) -> np.ndarray:
    """Which of the `inner` waits are well over the usual one, also for rows that come unevenly."""
    found = waits[inner & (waits > 0)]
    if not len(found):
        return np.zeros(len(waits), bool)
    middle = usual(found)
    longest = middle + max(middle / 2, 10 * float(np.quantile(np.abs(found - middle), 0.5, method="lower")))
    if spare_routine:
        count = min(max(round(_ROUTINE_SHARE * len(found)), 3), len(found))
        longest = max(longest, 2 * np.partition(found, -count)[-count])
    return inner & (waits > longest)
