"""Finds each row's history among earlier rows, by the rules that cut the policy's log into episodes."""

from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ding_ext.cells import spelling
from ding_ext.cells.arrays import array_of, plain, values
from ding_ext.cells.times import Dates
from ding_ext.errors import DataError, warn_once
from ding_ext.spec.history import HistorySpec
from ding_ext.spec.inputs import Columns, named_columns, read_earlier, rows_in
from ding_ext.spec.labels import are_texts
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import ActionSpace
from ding_ext.tree import Tree, leaves, map_tree

_NOTHING = np.zeros(0, bool), None, np.zeros(0)


def blank_history(obs: Tree, processor: Processor) -> Tree:
    """That of an episode's start, for each of these observations."""
    actions, rows = processor.actions, rows_in(obs)
    kind = torch.int64 if actions.discrete else torch.float32
    step = {"obs": obs, "action": torch.zeros(rows, *actions.shape or [], dtype=kind)}
    steps = map_tree(lambda part: part.new_zeros(rows, processor.history, *part.shape[1:]), step)
    return {**steps, "length": torch.zeros(rows, dtype=torch.int64)}


def history_of(rows: Any, obs: Tree, earlier: Any, processor: Processor, labels: list[Any]) -> Tree:
    """The history of `rows`, whose observations are `obs`. `earlier` may be `rows` itself."""
    history = blank_history(obs, processor)
    if isinstance(earlier, Sized) and not len(earlier):
        return history
    try:
        if _are_windows(earlier, processor):
            is_real, earlier_obs, actions = _from_windows(earlier, rows_in(obs), processor.history)
        else:
            is_real, earlier_obs, actions = _from_rows(rows, rows_in(obs), earlier, processor)
        if not is_real.any():
            return history
        steps = {"obs": read_earlier(earlier_obs, processor), "action": processor.actions.from_logged(actions, labels)}
    except DataError as error:
        raise DataError(f"The history cannot be read. {error}") from None

    def filled(blank: Tensor, part: Tensor) -> Tensor:
        part = part.reshape(-1, *blank.shape[2:])
        return blank.to(part.dtype).index_put_((torch.from_numpy(is_real),), part)

    earlier_steps = map_tree(filled, {name: history[name] for name in steps}, steps)
    return {**earlier_steps, "length": torch.from_numpy(is_real.sum(1))}


def _are_windows(earlier: Any, processor: Processor) -> bool:
    if not isinstance(earlier, Mapping) or not {"obs", "action"} <= earlier.keys():
        return False
    parts = leaves(earlier["obs"], "obs")
    return all(np.ndim(parts.get(name, ())) == 2 + len(shape) for name, shape in processor.obs_shapes.items())


def _from_windows(given: Mapping[str, Any], rows: int, steps: int) -> tuple[np.ndarray, Tree, np.ndarray]:
    """Return (B, steps) flags for the real steps, and their observations and actions, from (B, K, ...) arrays."""
    actions = np.asarray(given["action"])
    most = actions.shape[1]
    length = np.asarray(given.get("length", most))
    if len(actions) != rows or length.shape not in ((), (rows,)) or not np.isin(length, range(most + 1)).all():
        raise DataError(f"It needs the steps of {rows} rows, and a `length` is from 0 to {most} for each of them.")
    offsets = np.arange(-steps, 0)
    is_real = offsets >= -np.broadcast_to(length, rows)[:, None]
    row, step = is_real.nonzero()

    def taken(part: Any) -> np.ndarray:
        if np.shape(part)[:2] != actions.shape[:2]:
            raise DataError(f"Its obs has shape {list(np.shape(part))}, and its action {list(actions.shape)}.")
        return np.asarray(part)[row, offsets[step]]

    return is_real, map_tree(taken, given["obs"]), taken(actions)


def _from_rows(rows: Any, count: int, earlier: Any, processor: Processor) -> tuple[np.ndarray, Tree, np.ndarray]:
    """The same from rows as the log has them."""
    spec, order = processor.spec, processor.spec.history
    assert order is not None
    owners = None
    if isinstance(earlier, list) and all(isinstance(each, list) for each in earlier):
        if len(earlier) != count:
            raise DataError(f"It has {len(earlier)} lists of earlier rows, for {count} rows.")
        owners, order = np.arange(count).repeat(list(map(len, earlier))), replace(order, step=())
        if not (earlier := [row for each in earlier for row in each]):
            return _NOTHING
    if (past := named_columns(earlier, spec)) is None:
        raise DataError("Give its rows with their columns' names, as a DataFrame, a dict of columns or records.")
    present = past if earlier is rows else named_columns(rows, spec) or Columns({}, spec)
    logged = [_action_columns(columns, spec.action) for columns in (past, present)[: 1 + order.lagged]]
    has_no_action = [np.all([spelling.is_empty(column) for column in each.values()], 0) for each in logged]
    if not len(has_no_action[0]):
        return _NOTHING
    places, is_real = _Timeline(past, present, count, has_no_action, order, owners).windows(processor.history)
    if not is_real.any():
        return _NOTHING
    size, chosen = len(has_no_action[0]), places[:, :-1][is_real]

    def taken(column: Any) -> Any:
        if len(column) != size:
            raise DataError(f"It has {len(column)} observations, and {size} actions.")
        if isinstance(column, list):
            return [column[each] for each in chosen]
        return getattr(column, "iloc", column)[chosen]

    by_name = past.has_features or (spec.table and "obs" not in past)
    obs = {each.name: taken(past[each.name]) for each in spec.features} if by_name else None
    # In a lagged log a step's action is in the following row, which for the last step is the present one.
    deciding, inverse = np.unique(places[:, 1:][is_real] if order.lagged else chosen, return_inverse=True)
    by_table = zip(logged, (deciding[deciding < size], deciding[deciding >= size] - size), strict=False)
    actions = np.concatenate([_cells(columns, own, spec.action) for columns, own in by_table if len(own)])
    return is_real, obs or map_tree(taken, past["obs"]), actions[inverse]


def _action_columns(columns: Columns, space: ActionSpace) -> dict[str, pa.Array]:
    names = space.parts if space.parts and space.name not in columns else [space.name]
    found = {name: columns[name] for name in names}
    if len(lengths := set(map(len, found.values()))) > 1:
        raise DataError(f"Its actions' columns differ in length: {min(lengths)} and {max(lengths)}.")
    as_lists = {name: cells.tolist() for name, cells in found.items() if getattr(cells, "ndim", 1) > 1}
    return {name: plain(array_of(cells)) for name, cells in {**found, **as_lists}.items()}


def _cells(columns: Mapping[str, pa.Array], rows: np.ndarray, space: ActionSpace) -> np.ndarray:
    """The actions of those rows, with several columns side by side."""
    texts = {name for name, labels in zip(space.parts, space.labels, strict=False) if are_texts(labels)}
    parts = [
        np.array(spelling.as_labels(column.take(rows)), object)
        if space.is_text or name in texts
        else values(name, column.take(rows))
        for name, column in columns.items()
    ]
    return np.column_stack(parts) if parts[1:] else parts[0]


class _Timeline:
    """The earlier rows and then the present ones. The log's own readers give their ids, steps and flags."""

    def __init__(
        self,
        past: Columns,
        present: Columns,
        count: int,
        has_no_action: list[np.ndarray],
        order: HistorySpec,
        owners: np.ndarray | None,
    ) -> None:
        """`has_no_action` has flags for the earlier rows, and in a lagged log also for the `count` present ones.

        `owners` has the present row that each earlier one is for, if the caller has matched them.
        """
        self._order, self._earlier, self._same = order, len(has_no_action[0]), past is present
        self._tables = (past, self._earlier), (present, count)
        ids: list[np.ndarray | None] = [owners, np.arange(count)]
        if owners is None:
            ids = self._read("episode", order.episode)
        steps = self._read("step", order.step)
        if unnamed := [each for each, found in zip(("history", "rows"), ids, strict=True) if found is None]:
            is_one_series = not order.episode and (self._same or all(each is not None for each in steps))
            if any(each is not None and len(set(each)) > 1 for each in ids) or (
                count > 1 and len(unnamed) == 2 and not is_one_series
            ):
                raise DataError(self._unmatched(unnamed))
            ids = [None, None]
        self._ids, self._steps = self._joined(ids, 0), self._joined(steps, np.nan)
        #: Whether no later row can go on from a row, and whether it goes on from none.
        self._ends, self._begins = np.zeros((2, self._earlier + count), bool)
        if order.lagged:
            self._begins |= np.concatenate(has_no_action)
        else:
            self._ends[: self._earlier] = has_no_action[0]
        for role, name in order.flags:
            flags = self._joined(self._read(role, (name,)), role == "not_terminal")
            marks = self._begins if role == "is_first" else self._ends
            marks |= (flags == 0) if role == "not_terminal" else (flags != 0)

    def windows(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the (B, length + 1) places of each row's steps and of itself, and (B, length) flags for real steps."""
        places = np.arange(len(self._ids))
        is_earlier = places < self._earlier
        keys = np.where(is_earlier, places, places - self._earlier if self._same else self._earlier)
        if self._order.distinct_steps and not np.isnan(self._steps[is_earlier]).all():
            keys = np.nan_to_num(self._steps, nan=np.inf)
        order = np.lexsort((is_earlier, keys, self._ids))  # a row comes before a copy of itself
        is_copy = is_earlier[order][:-1] & (np.diff(self._ids[order]) == 0) & (keys[order][1:] == keys[order][:-1])
        order = order[~np.append(is_copy, False)]
        earlier, present = order[is_earlier[order]], places[~is_earlier]
        before = np.zeros(len(places), np.int64)
        before[order] = is_earlier[order].cumsum()
        wanted = before[present, None] + np.arange(-length, 0)
        found = np.column_stack([earlier[wanted.clip(0)], present])
        goes_on = (wanted >= 0) & self._follows(found[:, :-1], found[:, 1:])
        is_stale = np.diff(self._steps[found]) > (self._order.longest_wait or np.inf)
        if not self._same and (goes_on & is_stale)[:, -1].any():
            warn_once("A row comes long after the last of its history, so it counts as the start of an episode.")
        return found, np.logical_and.accumulate((goes_on & ~is_stale)[:, ::-1], 1)[:, ::-1].copy()

    def _follows(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        is_cut = self._ends[first] | self._begins[second] | (self._steps[second] < self._steps[first])
        return (self._ids[first] == self._ids[second]) & ~is_cut

    def _read(self, role: str, names: tuple[str, ...]) -> list[np.ndarray | None]:
        """For the earlier rows and for the present ones; None where they lack the columns."""
        from ding_ext.data.formats.readers import base, block, plan, table  # they are slow to import

        options = base.Options(findings=table.Findings(dates=Dates(self._order.day_first)))
        found: list[np.ndarray | None] = []
        for columns, rows in self._tables:
            if not names or not rows or not all(name in columns for name in names):
                found.append(None)
                continue
            arrays = {name: array_of(columns[name]) for name in names}
            cells = np.asarray(block.Block(plan.Plan({role: list(names)}, []), arrays, options, 0).read(names[0], role))
            if cells.shape != (rows,) or np.isnan(cells).any():
                raise DataError(f"Column {names[0]} needs one value in each of {rows} rows.")
            found.append(cells)
            options.findings.sources = {role: names[0]}  # so that the next is a later block, with the same origin
        if (alike := options.findings.alike_ids()) is not None:
            warn_once(alike)
        return found

    def _joined(self, columns: list[np.ndarray | None], missing: float) -> np.ndarray:
        pairs = zip(columns, self._tables, strict=True)
        return np.concatenate([np.full(rows, missing) if each is None else each for each, (_, rows) in pairs])

    def _unmatched(self, unnamed: list[str]) -> str:
        if self._order.episode:
            return (
                f"Give the {' and the '.join(unnamed)} the column {', '.join(self._order.episode)}, to match them by."
            )
        return (
            "The log had no episode column, so it is not known which earlier rows are whose. Pass one row at a time, "
            "or a history of {'obs': (B, steps, ...), 'action': (B, steps, ...)}."
        )
