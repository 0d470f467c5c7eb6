"""Which actions are allowed, from a list of labels or of flags in each cell."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ding_ext.errors import DataError
from ding_ext.spec.labels import folded, tidy

_FLAGS = {"0": False, "1": True, "0.0": False, "1.0": True, "false": False, "true": True}


@dataclass(frozen=True)
class Mask:
    """How a log gives its mask. Everywhere else a mask is (N, actions) flags, in the order of the policy's actions."""

    #: Its column, or `obs/action_mask`.
    name: str
    #: Whether a cell lists the labels of the allowed actions.
    lists: bool = False
    #: Its columns, if it has one for each action.
    columns: tuple[str, ...] = ()
    #: For each action, the place of its flag in the log.
    order: tuple[int, ...] = ()

    def read(self, cells: Sequence[Any], choices: Sequence[Any], as_logged: bool) -> np.ndarray:
        """From labels or flags in each cell. `as_logged` is for cells of the log's own column.

        Only `0|1` and `1|0` can be either. Those are labels in a column where the log lists labels, and else flags.
        """
        rows = [items_of(cell, choices) for cell in cells]
        allowed = as_labels(rows, choices)[0]
        for place, (cell, row) in enumerate(zip(cells, rows, strict=True)):
            may_be_labels = sorted(row) == ["0", "1"] and allowed[place].any()
            are_labels = isinstance(cell, Mapping) or (may_be_labels and self.lists and (as_logged or len(choices) > 2))
            if not are_labels and (flags := as_flags([row])) is not None:
                allowed[place] = self.ordered(flags, len(choices), as_logged and not self.lists)[0]
        return allowed

    def ordered(self, flags: np.ndarray, actions: int, as_logged: bool) -> np.ndarray:
        order = list(self.order) if as_logged else []
        if flags.shape[1] <= max(order, default=0) or (not order and flags.shape[1] != actions):
            raise DataError(f"The mask has {flags.shape[1]} flags, and the policy has {actions} actions.")
        return flags[:, order] if order else flags

    def cells_of(self, flags: np.ndarray, choices: Sequence[Any]) -> dict[str, Any]:
        """The column, or the columns, as the log has them."""
        if self.lists:
            patterns, inverse = np.unique(flags, axis=0, return_inverse=True)
            texts = ["|".join(str(choices[place]) for place in np.flatnonzero(each)) for each in patterns]
            return {self.name: np.array(texts, object)[inverse]}
        order = list(self.order if len(self.order) == flags.shape[1] else range(flags.shape[1]))
        logged = np.zeros((len(flags), max(len(self.columns), max(order) + 1)), bool)
        logged[:, order] = flags
        return dict(zip(self.columns, logged.T, strict=True)) if self.columns else {self.name: list(logged)}


def items_of(cell: Any, choices: Sequence[Any]) -> list[str]:
    """The entries of a list, or of a text such as `off|low` or `[1 0 1]`. Of a dict, the keys whose flag is set."""
    if isinstance(cell, Mapping):
        return [folded(label) for label, flag in cell.items() if _FLAGS.get(folded(flag))]
    if not isinstance(cell, str):
        return [folded(each) for each in cell] if np.iterable(cell) else [] if cell is None else [folded(cell)]
    known, items = set(map(folded, choices)), list[str]()
    for part in re.split(r"[|;]", folded(cell).strip("[]{}()")):
        for item in [part] if part.strip("'\" ") in known else part.split(","):
            item = item.strip("'\" ")
            items += map(folded, [item] if folded(item) in known else [word.strip("'\"") for word in item.split()])
    return items


def as_flags(rows: Sequence[Sequence[str]]) -> np.ndarray | None:
    """(N, A) if each row with any entry has as many, and all are flags."""
    widths = set(map(len, rows)) - {0}
    if len(widths) != 1 or min(widths) < 2 or not all(item in _FLAGS for row in rows for item in row):
        return None
    return np.array([[_FLAGS[item] for item in row] or [False] * min(widths) for row in rows])


def as_labels(rows: Sequence[Sequence[str]], choices: Sequence[Any]) -> tuple[np.ndarray, set[str]]:
    """Return (N, choices) flags, and the labels that are none of the choices."""
    places = {folded(label): place for place, label in enumerate(choices)}
    places.update({f"{label}.0": place for place, label in enumerate(choices) if isinstance(label, int)})
    flags, unknown = np.zeros((len(rows), len(choices)), bool), set[str]()
    for index, row in enumerate(rows):
        flags[index, [places[item] for item in row if item in places]] = True
        unknown.update(item for item in row if item not in places)
    return flags, unknown


def columns_by_name(names: Sequence[str], choices: Sequence[Any]) -> list[int] | None:
    """For each choice, the place of the one column such as `can_buy` or `buy_ok` that is named after it."""
    words, free = [f"_{tidy(name)}_" for name in names], set(range(len(names)))
    found = {}
    for label in sorted(choices, key=lambda label: -len(str(label))):  # very_high before high
        places = [place for place in free if f"_{tidy(str(label))}_" in words[place]]
        if len(places) != 1:
            return None
        found[label] = places[0]
        free.remove(places[0])
    return [found[label] for label in choices]


def columns_by_use(name: str, flags: np.ndarray, actions: np.ndarray, choices: Sequence[Any]) -> list[int]:
    """For each choice, the flag that must be its own, as the log takes only actions that are allowed."""
    possible = [set(np.flatnonzero(flags[actions == index].all(0))) for index in range(len(choices))]
    for _ in choices:
        settled = {min(each) for each in possible if len(each) == 1}
        possible = [each if len(each) == 1 else each - settled for each in possible]
    if any(len(each) != 1 for each in possible) or len(set.union(*possible)) < len(choices):
        raise DataError(
            f"Column {name} has a flag for each action, but the log does not show which is for which of "
            f"{', '.join(map(str, choices))}. List the allowed actions by name, or give each a column named after it."
        )
    return [int(min(each)) for each in possible]
