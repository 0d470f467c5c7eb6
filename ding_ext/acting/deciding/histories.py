"""Finds the rows' histories so that one bad row, among them or among the earlier ones, fails no other."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from ding_ext.acting.actor import Actor
from ding_ext.acting.earlier_rows import blank_history, history_of
from ding_ext.cells.arrays import columns_of, is_frame
from ding_ext.errors import DataError, SettingError
from ding_ext.spec.action_form import ActionForm
from ding_ext.spec.columns import UNREADABLE, Errors
from ding_ext.spec.labels import tidy
from ding_ext.spec.records import RowReader
from ding_ext.tree import Tree, map_tree, slice_rows, stack_rows

#: A search for bad ids and steps gives up after this many tries, as the fault is then the table's.
_MOST_TRIES = 1000


@dataclass(frozen=True)
class Preceded:
    """A table that ends with the rows to decide on, and is its own history."""

    table: pa.Table


class Histories:
    def __init__(self, actor: Actor, form: ActionForm) -> None:
        self._actor, self._form = actor, form
        self._reader = RowReader(actor.processor, actor.labels, with_mask=False)

    def __call__(self, rows: Any, obs: Tree, earlier: Any, errors: Errors) -> Tree:
        """An earlier row that cannot be read is like an outage: a history begins after it. It adds to `errors`."""
        if isinstance(earlier, Preceded):
            whole, count, found = self._with_numbers(earlier.table), len(rows), Errors()
            history = self(whole, obs[:1].expand(len(whole), *obs.shape[1:]), whole, found)
            errors.update({row - len(whole) + count: why for row, why in found.items() if row >= len(whole) - count})
            return slice_rows(history, np.s_[-count:])
        try:
            return self._strictly(rows, obs, earlier)
        except UNREADABLE:
            if isinstance(earlier, list) and len(earlier) == len(rows) and all(type(each) is list for each in earlier):
                return self._one_by_one(rows, obs, earlier, errors)
            frames = [_as_frame(each) for each in (rows, earlier)]
            if self._reader.table is None or any(each is None for each in frames):
                raise
        return self._around_bad_rows(frames[0], obs, frames[0] if earlier is rows else frames[1], errors)

    def _strictly(self, rows: Any, obs: Tree, earlier: Any) -> Tree:
        return history_of(rows, obs, earlier, self._actor.processor, self._actor.labels)

    def _with_numbers(self, table: pa.Table) -> pd.DataFrame:
        """A row lies in many histories, so its numbers are parsed here, once."""
        numbers = {tidy(each.name) for each in self._actor.processor.spec.features if each.holds == "numbers"}
        for place, name in enumerate(table.schema.names):
            if tidy(name) in numbers:
                with contextlib.suppress(pa.ArrowException):
                    table = table.set_column(place, name, table[name].cast(pa.float64()))
        return table.to_pandas(ignore_metadata=True)

    def _one_by_one(self, rows: Any, obs: Tree, earlier: list[list[Any]], errors: Errors) -> Tree:
        found = []
        for row, own in enumerate(earlier):
            present, own_obs = getattr(rows, "iloc", rows)[row : row + 1], slice_rows(obs, np.s_[row : row + 1])
            try:
                found.append(self._strictly(present, own_obs, [own]))
            except (*UNREADABLE, AttributeError, LookupError) as error:
                errors.setdefault(row, str(error) if isinstance(error, DataError) else "The history cannot be read.")
                found.append(blank_history(own_obs, self._actor.processor))
        return stack_rows(found, torch.cat)

    def _around_bad_rows(self, rows: pd.DataFrame, obs: Tree, earlier: pd.DataFrame, errors: Errors) -> Tree:
        space = self._actor.processor.spec.action
        names = [name for name in earlier if tidy(name) in map(tidy, (space.name, *self._form.columns))]
        if not names:
            raise DataError(f"The history needs the actions that were taken: {space.name}.")
        is_bad = np.isin(np.arange(len(earlier)), list(self._reader(earlier)[1]))
        taken = earlier[names].notna().any(axis=1).to_numpy() & ~is_bad
        cells = zip(*(earlier[name][taken] for name in names), strict=True)
        is_bad[taken] = [not self._is_action(dict(zip(names, each, strict=True))) for each in cells]
        if is_bad.all():
            self._strictly(rows, obs, earlier)
        lost, cleaned = self._unplaced(rows, obs, names), earlier.astype(dict.fromkeys(names, object))
        cleaned.loc[is_bad, names] = None
        errors.update({**lost, **errors})
        kept = np.setdiff1d(np.arange(len(rows)), list(lost))
        history = blank_history(obs, self._actor.processor)
        if len(kept):
            cleaned = cleaned.drop(index=list(lost if earlier is rows else self._unplaced(earlier, obs, names)))
            present = cleaned if earlier is rows else rows.iloc[kept]
            found = self._strictly(present, slice_rows(obs, kept), cleaned)
            map_tree(lambda part, own: part.index_copy_(0, torch.from_numpy(kept), own.to(part.dtype)), history, found)
        return history

    def _is_action(self, cells: dict[str, Any]) -> bool:
        given = {tidy(name): cell for name, cell in cells.items()}
        action = [given.get(tidy(name)) for name in self._form.columns] if len(cells) > 1 else cells.popitem()[1]
        try:
            return bool(np.isfinite(self._form.read(action)).all())
        except SettingError:
            return False

    def _unplaced(self, rows: pd.DataFrame, obs: Tree, actions: list[str]) -> Errors:
        """The rows whose id, step or flags cannot be read. With no actions, nothing else of them is."""
        rows, found, pending = rows.assign(**dict.fromkeys(actions)), Errors(), [np.arange(len(rows))]
        for _ in range(_MOST_TRIES):
            if not pending:
                return found
            part = rows.iloc[places := pending.pop()]
            try:
                self._strictly(part, slice_rows(obs, places * 0), part)
            except UNREADABLE as error:
                reason = str(error).replace(", at row 0,", "")
                if len(places) > 1:
                    pending += np.array_split(places, 2)
                else:
                    found[int(places[0])] = reason
        raise DataError(reason)


def _as_frame(rows: Any) -> pd.DataFrame | None:
    if is_frame(rows):
        return pd.DataFrame(columns_of(rows)).reset_index(drop=True)
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return rows.to_pandas(ignore_metadata=True)
    is_records = isinstance(rows, list) and all(isinstance(each, Mapping) for each in rows)
    return pd.DataFrame(rows, dtype=object) if is_records else None
