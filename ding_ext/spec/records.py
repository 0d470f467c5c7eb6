"""Reads the rows to decide on. One that cannot be read gets an error of its own, and harmless values in its place.

Plain records, as a server gets them, are read by Python alone, which is quickest for a few. All else is read a column
at a time, by the features themselves.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ding_ext.cells.arrays import array_of, columns_of, is_frame
from ding_ext.cells.spelling import PADDING
from ding_ext.errors import DataError
from ding_ext.spec.columns import UNREADABLE, Errors, TableReader
from ding_ext.spec.features import Feature, Flag, Ordinal, Time
from ding_ext.spec.fields import cell_of
from ding_ext.spec.inputs import Observation, read, rows_in
from ding_ext.spec.labels import UNSEEN, folded, tidy
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK
from ding_ext.tree import leaves, map_tree, stack_rows

_LARGEST = float(np.finfo(np.float32).max)
_NUMBERS = frozenset((float, int, bool))
_ISO_TIME = re.compile(r"((?:19|20)\d\d-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{3}|\.\d{6})?)?)?)(Z|[-+]\d\d:\d\d)?")
_EPOCH = datetime(1970, 1, 1)


class RowReader:
    def __init__(self, processor: Processor, labels: Sequence[Any], with_mask: bool = True) -> None:
        """`labels` are what a mask's flags stand for."""
        self._processor, self._labels, spec = processor, labels, processor.spec
        self._mask = spec.mask if spec.has_mask_column and with_mask else None
        is_flat = list(processor.frame_shapes) == ["obs"] and processor.frames == 1
        #: None unless an observation is one array, which a table's columns can fill.
        self.table = TableReader(processor, labels, self._mask) if is_flat else None
        self._cell_readers = [(each, _cell_reader(each)) for each in self.table.features] if self.table else []
        #: A record that lacks the first feature may give all its values as `obs`.
        self._first = self._cell_readers[0][0].name if self._cell_readers else None
        self._whole = [(each, _cell_reader(each)) for each in self.table.whole] if self.table else []
        self._flags = lru_cache(4096)(self._read_flags)

    def __call__(self, rows: Any) -> tuple[Observation, Errors]:
        """It raises only for what is wrong with all rows, such as a missing column or an array's shape."""
        if isinstance(rows, list | tuple) and (not rows or isinstance(rows[0], Mapping)):
            if self.table is None:
                return self._checked(*self._nested(rows))
            with contextlib.suppress(*UNREADABLE, LookupError):
                return self._plain(rows), {}
            return self._checked(*self._from_records(rows))
        if isinstance(rows, pa.Table | pa.RecordBatch):
            return self._checked(*self.table.read_table(rows)) if self.table else self(rows.to_pylist())
        if self.table is not None and is_frame(rows) and self.table.knows(columns := columns_of(rows)):
            return self._checked(*self.table.read(columns, len(rows)))
        try:
            return self._checked(read(rows, self._processor, self._labels, checked=False), {})
        except DataError:
            if self.table is None or not isinstance(rows, Mapping) or not self.table.knows(rows):
                raise
            lengths = {
                len(each) if isinstance(each, Sized) and not isinstance(each, str) else 0 for each in rows.values()
            }
            if len(lengths) > 1 or 0 in lengths:
                raise
            return self._checked(*self.table.read(rows, lengths.pop()))

    def _plain(self, records: Sequence[Mapping[str, Any]]) -> Observation:
        """It raises for anything out of the ordinary."""
        assert self.table is not None
        values: list[float] = []
        for record in records:
            for feature, read_cell in self._whole if self._first not in record else self._cell_readers:
                if feature.shape:
                    values += read_cell(record[feature.name])
                else:
                    values.append(read_cell(record[feature.name]))
        mask = None
        if self._mask is not None:
            names = self._mask.columns
            cells: list[Any] = [[each[name] for name in names] if names else each[self._mask.name] for each in records]
            flags = [self._flags(tuple(cell) if isinstance(cell, list) else cell) for cell in cells]
            mask = np.array(flags, bool).reshape(len(records), len(self._labels))
        return self.table.observation(np.array(values, self.table.dtype), mask, len(records))

    def _read_flags(self, cell: Any) -> np.ndarray:
        assert self._mask is not None
        if self._mask.columns:
            flags = self._mask.ordered(np.array([[(0, 1).index(each) for each in cell]]) > 0, len(self._labels), True)
        else:
            flags = self._mask.read([cell], self._labels, as_logged=True)
        if not flags.any() or len(repr(cell)) > 64 * len(self._labels):  # a long one is not kept
            raise ValueError
        return flags[0]

    def _from_records(self, records: Sequence[Any]) -> tuple[Observation, Errors]:
        """A key that a record lacks is a gap only if the log has gaps there."""
        assert self.table is not None
        errors, columns = Errors(), dict[str, list[Any]]()
        for row, record in enumerate(records):
            try:
                cells = self._cells(record)
            except DataError as error:
                errors[row] = str(error)
                continue
            for name, cell in cells.items():
                columns.setdefault(name, [None] * len(records))[row] = None if _is_missing(cell) else cell
        if len(errors) == len(records):
            return self.table.blank(len(records)), errors
        groups, parts, found = _of_one_kind(columns, len(records)), [], Errors()
        for rows in groups:
            part, own = self.table.read(
                {name: [each[row] for row in rows] for name, each in columns.items()}, len(rows)
            )
            parts.append(part)
            found.update({rows[row]: why for row, why in own.items()})
        order = torch.from_numpy(np.concatenate(groups).argsort())
        mask = None if part.mask is None else stack_rows([each.mask for each in parts], torch.cat)[order]
        return replace(part, obs=torch.cat([each.obs for each in parts])[order], mask=mask), {**found, **errors}

    def _cells(self, record: Any) -> dict[str, Any]:
        assert self.table is not None
        if not isinstance(record, Mapping):
            raise DataError(f"A row is a dict of its columns, not {record!r:.40}.")
        given = {**{tidy(str(name)[:1000]): cell for name, cell in record.items()}, **record}
        if self.table.is_whole(given):
            given.update(self.table.cells_in(given["obs"]))
        cells = {}
        for feature in self.table.features:
            parts = (f"{tidy(feature.name)}_{index}" for index in range(feature.size))
            if feature.name in given or tidy(feature.name) in given:
                cells[feature.name] = given.get(feature.name, given.get(tidy(feature.name)))
            elif feature.shape and next(parts) in given:
                cells[feature.name] = [given.get(f"{tidy(feature.name)}_{index}") for index in range(feature.size)]
            elif "." in feature.name or feature.gaps or "" in feature.categories:
                cells[feature.name] = cell_of(feature, record)
            else:
                raise DataError(f"The row has no {feature.name}.")
        if (mask := self._mask) is not None:
            spellings = [(mask.name,), (MASK,), *([mask.columns] if mask.columns else [])]
            names = next((each for each in spellings if all(tidy(name) in given for name in each)), None)
            if names is None:
                raise DataError(f"The row has no mask: {mask.name}.")
            cells.update({name: given[tidy(name)] for name in names})
        return cells

    def _nested(self, records: Sequence[Any]) -> tuple[Observation, Errors]:
        """Observations with several parts, or stacked frames, each under `obs` or as the record itself."""
        errors, found = Errors(), {}
        parts = {name.split("/")[1] for name in self._processor.frame_shapes if "/" in name}
        for row, record in enumerate(records):
            try:
                obs = record.get("obs", {name: record[name] for name in parts & record.keys()} or record)
                batch = obs if self._processor.spec.table else map_tree(lambda part: np.array([part]), obs)
                given = {"obs": batch, MASK: [record.get(MASK)]} if self._mask and batch is not obs else batch
                found[row] = read([record] if batch is obs else given, self._processor, self._labels, checked=False)
            except (*UNREADABLE, AttributeError) as error:
                errors[row] = str(error)
        if not found:
            return Observation(torch.zeros(len(records), 0)), errors
        first = next(iter(found.values()))
        each = [found.get(row, first) for row in range(len(records))]
        mask = None if first.mask is None else stack_rows([one.mask for one in each], torch.cat)
        return replace(first, obs=stack_rows([one.obs for one in each], torch.cat), mask=mask), errors

    def _checked(self, observation: Observation, errors: Errors) -> tuple[Observation, Errors]:
        """Add the errors of values that no policy acts on, and of masks that allow nothing."""
        spec, rows = self._processor.spec, rows_in(observation.obs)
        for name, part in leaves(observation.obs, "obs").items() if len(errors) < rows else ():
            values = part.numpy()
            if values.dtype.kind != "f" or (not spec.precise and np.abs(values).max() <= _LARGEST):
                continue
            wrong = self._processor.unreadable(name, part).numpy() | (np.abs(values) > _LARGEST)
            for feature, flags in [*spec.values_of(name, wrong), (Feature(name), wrong)] if wrong.any() else ():
                for row in np.flatnonzero(flags.reshape(rows, -1).any(1)).tolist():
                    errors.setdefault(row, f"{feature.name} has {values[row][wrong[row]][0]}. {feature.expects}")
            values[wrong] = 0
        if observation.mask is not None:
            if len(mask := observation.mask.numpy()) != rows:
                raise DataError(f"The mask has {len(mask)} rows, and the observations have {rows}.")
            empty = np.flatnonzero(~mask.any(1))
            errors = {**dict.fromkeys(empty.tolist(), "The row's mask allows none of the policy's actions."), **errors}
            mask[empty] = True
        return observation, errors


def _of_one_kind(columns: Mapping[str, list[Any]], count: int) -> list[list[int]]:
    """Groups of rows in which no column mixes numbers, texts, lists and dicts, as it would then be read as text."""
    mixed = []
    for cells in columns.values():
        kinds = [None if cell is None else float if type(cell) in _NUMBERS else type(cell) for cell in cells]
        if len(found := [kind for kind in dict.fromkeys(kinds) if kind]) > 1:
            mixed.append([kind or found[0] for kind in kinds])
    groups: dict[tuple[type, ...], list[int]] = {}
    for row in range(count):
        groups.setdefault(tuple(kinds[row] for kinds in mixed), []).append(row)
    return list(groups.values())


def _is_missing(cell: Any) -> bool:
    """A DataFrame's records have NaN for a missing text too."""
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _cell_reader(feature: Feature) -> Callable[[Any], Any]:
    """From a cell of the usual type to its value or values. It raises for any other."""
    limit, codes = min(feature.limit, _LARGEST), {folded(label): code for code, label in enumerate(feature.categories)}

    def number(cell: Any) -> float:
        if type(cell) in _NUMBERS and -limit < cell < limit:
            return cell
        if cell is None and not feature.shape:
            return math.nan
        raise TypeError

    def vector(cell: Any) -> list[float]:
        if type(cell) is not list or (len(cell),) != feature.shape:
            raise TypeError
        return [number(each) for each in cell]

    def label(cell: Any) -> int:
        if type(cell) is not str and not _is_missing(cell):
            raise TypeError
        return codes.get(folded(cell.strip(PADDING)) if type(cell) is str else "", UNSEEN)

    def time(cell: Any) -> float:
        found = _ISO_TIME.fullmatch(cell) if type(cell) is str else None
        return (datetime.fromisoformat(found[1]) - _EPOCH).total_seconds() if found else number(cell)

    def other(cell: Any) -> Any:
        value = feature.read(array_of([cell])).reshape(feature.size).tolist()
        return vector(value) if feature.shape else number(value[0])

    if type(feature) in (Feature, Flag, Ordinal):
        return vector if feature.shape else number
    return label if feature.is_text else time if type(feature) is Time else other
