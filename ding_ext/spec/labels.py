"""When two column names, or two labels, count as the same."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ding_ext.errors import DataError

#: The code of a label that is none of the known ones.
UNSEEN = -1


@lru_cache(maxsize=1 << 17)
def tidy(name: str) -> str:
    """`Next Obs[0]`, `nextObs.0` and `next_obs_0` are one name."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


def folded(label: object) -> str:
    """Labels are the same whatever their case, padding, Unicode form and closing full stop."""
    return unicodedata.normalize("NFKC", str(label)).casefold().strip().removesuffix(".")


def places_in(known: Sequence[Any], labels: Sequence[Any]) -> np.ndarray:
    """The index of each label among the known ones, or UNSEEN."""
    index = {_key(label): place for place, label in enumerate(known)}
    return np.array([index.get(_key(label), UNSEEN) for label in labels], np.int64)


def are_texts(labels: Sequence[Any]) -> bool:
    return bool(labels) and isinstance(labels[0], str)


def union(first: Sequence[Any], second: Sequence[Any]) -> tuple[Any, ...]:
    """The labels of both, sorted, and spelled as in `first`."""
    labels = {_key(label): label for label in (*second, *first)}
    if len({isinstance(label, str) for label in labels.values()}) > 1:
        raise DataError("One of the logs has its actions as text, and another as numbers.")
    return tuple(labels[key] for key in sorted(labels))


def order_by_name(given: Sequence[str], wanted: Sequence[str], what: str) -> list[int] | None:
    """For each wanted name, its place among the given ones. None if they have no name in common to go by.

    `what` is the noun for the error, which is raised when only some of the names match.
    """
    tidy_suffices = all(len(set(map(tidy, side))) == len(side) for side in (given, wanted))
    key = tidy if tidy_suffices else str  # `load` beside `load %`
    places = {key(name): place for place, name in enumerate(given)}
    keys = [key(name) for name in wanted]
    if list(map(key, given)) == keys:
        return list(range(len(keys)))
    if places.keys().isdisjoint(keys):
        return None
    if missing := [name for name in wanted if key(name) not in places]:
        raise DataError(f"There is no {what} {missing[0]} among {', '.join(given)}.")
    if extra := [name for name in given if key(name) not in keys]:
        raise DataError(f"The {what} {extra[0]} is not among {', '.join(wanted)}.")
    return [places[each] for each in keys]


def listed(labels: Sequence[Any], most: int = 8) -> str:
    """The first few, for a line of text."""
    shown = ", ".join(str(label)[:24].replace("\n", " ") or "(empty)" for label in labels[:most])
    return shown + (", ..." if len(labels) > most else "")


def _key(label: Any) -> Any:
    if isinstance(label, tuple):
        return tuple(map(_key, label))
    return folded(label) if isinstance(label, str) else label
