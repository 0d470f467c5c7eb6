"""A setting that follows the number of updates."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

from ding_ext.errors import SettingError

#: The value at a share of the way from one point to the next.
_CURVES: dict[str, Callable[[float, float, float], float]] = {
    "linear": lambda start, end, share: start + (end - start) * share,
    "cosine": lambda start, end, share: start + (end - start) * (1 - math.cos(math.pi * share)) / 2,
    "geometric": lambda start, end, share: start * (end / start) ** share,
    "step": lambda start, end, share: start,
}


class Schedule:
    """Give it in place of a numeric setting: `Schedule({0: 2.5, 10_000: 0.5})`.

    `points` maps a number of updates to the value after that many. Before the first and after the last the value is
    constant. Between them it follows `curve`: "linear", "cosine", "geometric" or "step". In a config file and after
    `--set`, a schedule is its text: `linear 0:2.5 10000:0.5`.
    """

    def __init__(self, points: Mapping[int, float], curve: str = "linear") -> None:
        if not isinstance(points, Mapping) or not points or not all(_is_point(*point) for point in points.items()):
            raise SettingError(
                f"A schedule maps numbers of updates to finite values, such as {{0: 2.5, 1000: 0.5}}, not {points!r}."
            )
        if curve not in _CURVES:
            raise SettingError(f"A schedule's curve is one of {', '.join(_CURVES)}, not {curve!r}.")
        if curve == "geometric" and min(points.values()) <= 0:
            raise SettingError("The values of a geometric schedule must be above 0.")
        self.points = {int(updates): float(points[updates]) for updates in sorted(points)}
        self.curve = curve

    def __call__(self, updates: int) -> float:
        """Return the value after this many updates, which the next update uses."""
        counts, values = list(self.points), list(self.points.values())
        passed = bisect_right(counts, updates)
        if passed in (0, len(counts)):
            return values[max(passed - 1, 0)]
        share = (updates - counts[passed - 1]) / (counts[passed] - counts[passed - 1])
        return _CURVES[self.curve](values[passed - 1], values[passed], share)

    def __str__(self) -> str:
        return " ".join([self.curve, *(f"{updates}:{value!r}" for updates, value in self.points.items())])

    def __repr__(self) -> str:
        return f"Schedule({self.points}, {self.curve!r})"


def _is_point(updates: Any, value: Any) -> bool:
    whole = isinstance(updates, Integral) or (isinstance(updates, float) and updates.is_integer())
    return whole and updates >= 0 and isinstance(value, Real) and math.isfinite(value)


class Scheduled:
    """A number that knows the schedule it is from. A config holds it, so that all who read the setting get a number."""

    schedule: Schedule


class _Float(Scheduled, float):
    pass


class _Int(Scheduled, int):
    pass


def value_after(schedule: Schedule, updates: int, whole: bool) -> Any:
    value = _Int(round(schedule(updates))) if whole else _Float(schedule(updates))
    value.schedule = schedule
    return value


def schedule_in(value: Any) -> Schedule | None:
    """Return the schedule that a setting's value is, spells or is from; or None."""
    if isinstance(value, Schedule):
        return value
    if isinstance(value, Scheduled):
        return value.schedule
    if not isinstance(value, str) or ":" not in value or value.split()[0] not in _CURVES:
        return None
    curve, *words = value.split()
    try:
        points = {float(updates): float(number) for updates, number in (word.split(":") for word in words)}
    except ValueError:
        points = {}
    if len(points) != len(words):
        raise SettingError(
            f"{value!r} is no schedule. Write each point once, as UPDATES:VALUE: 'linear 0:2.5 1000:0.5'."
        )
    return Schedule(points, curve)  # type: ignore[arg-type]
