"""Any kind of action as a row of parts, each a label or a number. Exploring and falling back then need no cases.

The *form* of a batch of actions is (B, parts) float64: the index of a label, or a number in the log's units.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ding_ext.errors import SettingError
from ding_ext.spec.labels import UNSEEN, folded, listed, order_by_name, places_in
from ding_ext.spec.spec import ActionSpace


@dataclass(frozen=True)
class ActionForm:
    #: The action's columns. A part whose labels are tuples has several.
    columns: tuple[str, ...]
    #: For each part its labels, or none for a number.
    labels: tuple[tuple[Any, ...], ...]
    #: Whether the columns' names are the log's own. Otherwise the action is one value, or one vector.
    named: bool = False
    #: Whether the log has a single value for an action.
    single: bool = False
    #: The part that a mask is for.
    masked: int = 0

    @classmethod
    def of(cls, space: ActionSpace, shape: Sequence[int], labels: Sequence[Any]) -> ActionForm:
        """`shape` is that of a stored action, and `labels` are a discrete policy's actions, or none."""
        width = math.prod(shape) if not labels else len(labels[0]) if isinstance(labels[0], tuple) else 1
        single = not isinstance(labels[0], tuple) if labels else not shape
        named = not single and len(space.parts) == width
        columns = (space.name,) if width == 1 else tuple(f"{space.name}_{index}" for index in range(width))
        own = (tuple(labels),) if labels else space.labels or ((),) * width
        masked = 0 if labels else space.masked or 0
        return cls(space.parts if named else columns, own, named, single, masked)

    @cached_property
    def labelled(self) -> list[int]:
        """The places of the parts with labels, the masked one first."""
        return sorted((part for part, own in enumerate(self.labels) if own), key=lambda part: part != self.masked)

    @cached_property
    def numbers(self) -> list[int]:
        return [part for part, own in enumerate(self.labels) if not own]

    def form_of(self, stored: np.ndarray) -> np.ndarray:
        """From actions as a log stores them. Among several parts, a label that is a number is stored as itself."""
        form = stored.reshape(len(stored), -1).astype(np.float64)
        for part in self.labelled if stored.dtype.kind == "f" else ():
            if not isinstance(self.labels[part][0], str):
                form[:, part] = np.abs(form[:, part, None] - self.labels[part]).argmin(1)
        return form

    def as_lists(self, form: np.ndarray) -> list[Any]:
        """For JSON: a value, a list or a dict for each row."""
        rows = [self._cells(row) for row in form.tolist()]
        if self.named:
            return [dict(zip(self.columns, row, strict=True)) for row in rows]
        return [row[0] for row in rows] if self.single else rows

    def as_columns(self, form: np.ndarray, missing: np.ndarray) -> dict[str, pa.Array]:
        arrays = []
        for own, values in zip(self.labels, form.T, strict=True):
            if not own:
                arrays.append(pa.array(values.astype(np.float32), mask=missing))
                continue
            indices = pa.array(values.astype(np.int64), mask=missing)
            choices = zip(*own, strict=True) if isinstance(own[0], tuple) else [own]
            arrays += [pa.array(each).take(indices) for each in choices]
        return dict(zip(self.columns, arrays, strict=True))

    def read(self, action: Any) -> np.ndarray:
        """The (parts,) form of one action: as the log has it, as a dict by column, or as text such as `gas,2.5`."""
        if isinstance(action, str) and all(f"{name}=" in action for name in self.columns):
            action = dict(pair.partition("=")[::2] for pair in action.split(",", len(self.columns) - 1))
        if isinstance(action, Mapping):
            action = [action.get(name) for name in self.columns]
        cells = action.split(",", len(self.columns) - 1) if isinstance(action, str) else np.ravel(action).tolist()
        if len(cells) != len(self.columns):
            raise SettingError(f"An action has a value for each of {listed(self.columns)}, and {action!r} has not.")
        form = []
        by_part: list[Any] = cells if len(cells) == len(self.labels) else [cells]
        for own, cell in zip(self.labels, by_part, strict=True):
            try:
                form.append(list(map(_spelled, own)).index(_spelled(cell)) if own else float(cell))
            except (TypeError, ValueError):
                wanted = f"It has: {listed(own, 20)}." if own else "It needs a number there."
                raise SettingError(f"The policy has no action {cell!r}. {wanted}") from None
        return np.array(form, np.float64)

    def order_in(self, other: ActionForm) -> list[int]:
        """For each of these parts, its place among another policy's."""
        by_name = self.named and other.named and len(self.labels) == len(self.columns) == len(other.labels)
        order = (by_name and order_by_name(other.columns, self.columns, "action")) or list(range(len(other.labels)))
        kinds = [[type(own[0]) if own else None for own in each.labels] for each in (self, other)]
        same_columns = len(self.columns) == len(other.columns)
        reordered = not by_name and self.columns != other.columns and {*self.columns} == {*other.columns}
        if reordered or not same_columns or kinds[0] != [kinds[1][place] for place in order]:
            raise SettingError(
                f"The two policies have different kinds of action: {listed(self.columns)} and {listed(other.columns)}."
            )
        return order

    def joined(self, other: ActionForm) -> ActionForm:
        """With the labels that only the other has, after its own."""
        labels = []
        for own, place in zip(self.labels, self.order_in(other), strict=True):
            theirs = other.labels[place]
            labels.append((*own, *(theirs[index] for index in np.flatnonzero(places_in(own, theirs) == UNSEEN))))
        return replace(self, labels=tuple(labels))

    def _cells(self, row: list[float]) -> list[Any]:
        cells = [own[int(value)] if own else value for own, value in zip(self.labels, row, strict=True)]
        return list(cells[0]) if isinstance(cells[0], tuple) else cells


def _spelled(label: Any) -> list[str]:
    """So that 2, 2.0 and "2" are one label."""
    return [folded(each).removesuffix(".0") for each in (label if isinstance(label, tuple | list) else [label])]
