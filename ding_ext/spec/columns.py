"""Reads a table's columns as observations, and names each row that has a cell which cannot be read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ding_ext.cells import spelling
from ding_ext.cells.arrays import array_of, plain
from ding_ext.errors import DataError, suggestion
from ding_ext.spec.features import Constant, Feature, Time
from ding_ext.spec.fields import cell_of
from ding_ext.spec.inputs import Observation
from ding_ext.spec.labels import places_in, tidy
from ding_ext.spec.masks import Mask
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import MASK

#: For each row that cannot be read, the reason.
Errors = dict[int, str]
#: What reading a bad cell may raise. A DataError is a ValueError.
UNREADABLE = (ValueError, TypeError, OverflowError, pa.ArrowException)
#: A file's reader gives the reason in this column, where a line is no row at all.
UNREAD = "\0unread"


class TableReader:
    def __init__(self, processor: Processor, labels: Sequence[Any], mask: Mask | None) -> None:
        spec, self._labels, self._shape = processor.spec, labels, processor.frame_shapes["obs"]
        features = spec.features if spec.table else [Feature("obs", tuple(self._shape))]
        #: Those that a row must give.
        self.features = [each for each in features if not isinstance(each, Constant)]
        #: All of them as one array, `obs`.
        self.whole = [Feature("obs", tuple(self._shape))] if self.features else []
        self.dtype = np.float64 if spec.precise else np.float32
        self._mask = mask

    def knows(self, names: Iterable[Any]) -> bool:
        """Whether a table with these columns is meant by name, and not as an array."""
        return not self.features or bool(self.used(names))

    def is_whole(self, names: Collection[Any]) -> bool:
        """Whether `obs` stands for all the features, as an environment gives them."""
        has_fields = any(each.name.startswith("obs.") for each in self.features)
        return "obs" in names and not has_fields and not any(each.name in names for each in self.features)

    def cells_in(self, obs: Any) -> dict[str, Any]:
        """The features' cells in one whole observation, which has a text's index in its place."""
        values, cells = np.array(obs, object).ravel(), {}
        if len(values) != (size := sum(each.size for each in self.features)) or isinstance(obs, Mapping):
            raise DataError(f"obs has {obs!r:.40}, which is not {size} numbers.")
        for feature in self.features:
            own, values = values[: feature.size].reshape(feature.shape).tolist(), values[feature.size :]
            cells[feature.name] = own if not feature.is_text or isinstance(own, str) else _label(feature, own)
        return cells

    def used(self, names: Iterable[Any]) -> list[Any]:
        """Those of the columns that it reads."""
        wanted = {tidy(each.name) for each in (*self.features, *self.whole)} | {
            tidy(each.name.split(".")[0]) for each in self.features
        }
        wanted |= {tidy(name) for name in (self._mask.name, MASK, *self._mask.columns)} if self._mask else set()
        arrays = {tidy(each.name) for each in self.features if each.shape}
        return [name for name in names if (key := tidy(str(name))) in wanted or key.rstrip("0123456789")[:-1] in arrays]

    def observation(self, values: np.ndarray, mask: np.ndarray | None, rows: int) -> Observation:
        obs = values.reshape(rows, *self._shape) if self.features else np.zeros((rows, *self._shape), self.dtype)
        return Observation(torch.from_numpy(obs), None if mask is None else torch.from_numpy(mask), by_name=True)

    def blank(self, rows: int) -> Observation:
        mask = None if self._mask is None else np.ones((rows, len(self._labels)), bool)
        return self.observation(np.zeros((rows, *self._shape), self.dtype), mask, rows)

    def read_table(self, table: pa.Table | pa.RecordBatch) -> tuple[Observation, Errors]:
        columns = dict(zip(table.schema.names, table.columns, strict=True))
        observation, errors = self.read(columns, len(table))
        if UNREAD in columns:
            errors.update((row, text) for row, text in enumerate(columns[UNREAD].to_pylist()) if text)
        return observation, errors

    def read(self, given: Mapping[Any, Any], rows: int) -> tuple[Observation, Errors]:
        if not rows:
            return self.blank(0), {}
        columns = _Table(given)
        values, start = np.empty((sum(each.size for each in self.features), rows), self.dtype), 0
        with np.errstate(over="ignore"):  # infinity is refused later
            for feature in self.whole if self.is_whole(given) else self.features:
                values[start : start + feature.size] = columns.values(feature).reshape(rows, -1).T
                start += feature.size
        mask = self._flags(columns)
        return self.observation(np.ascontiguousarray(values.T), mask, rows), columns.errors

    def _flags(self, columns: _Table) -> np.ndarray | None:
        if (mask := self._mask) is None:
            return None
        if not mask.columns or mask.name in columns or MASK in columns:
            name = MASK if mask.name not in columns and MASK in columns else mask.name

            def read(cells: pa.Array) -> np.ndarray:
                return mask.read(cells.to_pylist(), self._labels, as_logged=name == mask.name)

            return columns.by_cell(name, columns[name], read, (len(self._labels),), "no mask") != 0
        numbers = np.stack([columns.values(Feature(name)) for name in mask.columns], 1)
        for row, place in np.argwhere(~np.isin(numbers, (0, 1))).tolist():
            columns.errors.setdefault(row, f"{mask.columns[place]} needs a flag.")
        return mask.ordered(numbers != 0, len(self._labels), as_logged=True)


class _Table:
    """Finds a column by its exact name, or else by another spelling of it."""

    def __init__(self, given: Mapping[Any, Any]) -> None:
        self._given = given
        self._names = {**{tidy(str(name)): name for name in given}, **{name: name for name in given}}
        self.errors: Errors = {}

    def __contains__(self, name: str) -> bool:
        return name in self._names or tidy(name) in self._names

    def __getitem__(self, name: str) -> pa.Array:
        if name not in self:
            names = list(map(str, self._given))
            raise DataError(f"The policy needs a column {name}.{suggestion(name, names)} It got: {names[:50]}.")
        return _array(self._given[self._names.get(name, self._names.get(tidy(name)))])

    def values(self, feature: Feature) -> np.ndarray:
        """(rows, ...) as a log stores them."""
        name, holders = feature.name, [each for each in self._given if feature.name.startswith(f"{each}.")]
        if name not in self and feature.shape and f"{name}_0" in self:
            return np.stack([self.values(Feature(f"{name}_{index}")) for index in range(feature.size)], 1)
        cells = self._field(feature, holders) if name not in self and holders else self[name]

        def read(cells: pa.Array) -> np.ndarray:
            if feature.is_text:
                encoded = spelling.as_labels(cells).dictionary_encode()
                return places_in(feature.categories, encoded.dictionary.to_pylist())[encoded.indices.to_numpy()]
            return feature.read(cells)

        if feature.holds == "numbers" and not feature.shape and _may_be_numbers(cells.type):
            with contextlib.suppress(pa.ArrowInvalid):
                return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if not feature.is_text:
            with contextlib.suppress(*UNREADABLE):
                return _shaped(read(cells), len(cells), feature.shape)
        wanted = f"not {feature.size} numbers" if feature.shape else "not a number"
        wanted = "no label" if feature.is_text else "no time" if isinstance(feature, Time) else wanted
        return self.by_cell(name, cells, read, feature.shape, wanted)

    def by_cell(
        self, name: str, cells: pa.Array, read: Callable[[pa.Array], Any], shape: tuple[int, ...], fault: str
    ) -> np.ndarray:
        """Read the distinct cells, and halve those that fail until the bad ones are found."""
        distinct, inverse = _distinct(cells)
        values, reasons = np.zeros((len(distinct), *shape)), {}
        pending = _suspects_apart(distinct)
        while pending:
            places = pending.pop()
            try:
                values[places] = _shaped(read(distinct.take(places)), len(places), shape)
            except UNREADABLE as error:
                if len(places) > 1:
                    pending += np.array_split(places, 2)
                    continue
                is_told = isinstance(error, DataError) and " row " not in str(error)
                cell = distinct[places[0]].as_py()
                reasons[places[0]] = str(error) if is_told else f"{name} has {cell!r:.40}, which is {fault}."
        for row in np.flatnonzero(np.isin(inverse, list(reasons))).tolist() if reasons else ():
            self.errors.setdefault(row, reasons[inverse[row]])
        return values[inverse]

    def _field(self, feature: Feature, holders: list[str]) -> pa.Array:
        """A feature inside the cells of another column."""
        with contextlib.suppress(*UNREADABLE):
            return plain(pc.struct_field(self[holders[0]], feature.name[len(holders[0]) + 1 :].split(".")))
        cells = []
        for row, outer in enumerate(zip(*(self[name].to_pylist() for name in holders), strict=True)):
            try:
                cells.append(cell_of(feature, dict(zip(holders, outer, strict=True))))
            except DataError as error:
                cells.append(None)
                self.errors.setdefault(row, str(error))
        return _array(cells)


def _label(feature: Feature, code: Any) -> Any:
    return next((label for place, label in enumerate(feature.categories) if place == code), str(code))


def _array(cells: Any) -> pa.Array:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return plain(cells)
    try:
        return plain(array_of(list(cells) if getattr(cells, "ndim", 1) > 1 else cells))
    except UNREADABLE:  # such as half of a surrogate pair
        return pa.array(
            [cell if cell is None else str(cell).encode(errors="backslashreplace").decode() for cell in cells]
        )


def _may_be_numbers(kind: pa.DataType) -> bool:
    return spelling.is_text(kind) or pa.types.is_floating(kind) or pa.types.is_integer(kind)


def _shaped(values: Any, rows: int, shape: tuple[int, ...]) -> np.ndarray:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        raise TypeError
    return values.reshape(rows, *shape)


def _distinct(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct cells, and each row's place among them. Lists are told apart by their text."""
    with contextlib.suppress(pa.ArrowException):
        encoded = cells.dictionary_encode(null_encoding="encode")
        return encoded.dictionary, encoded.indices.to_numpy()
    with contextlib.suppress(pa.ArrowException):
        inverse = _distinct(pc.binary_join(cells.cast(pa.list_(pa.string())), "\0"))[1]
        return cells.take(np.unique(inverse, return_index=True)[1]), inverse
    return cells, np.arange(len(cells))


def _suspects_apart(cells: pa.Array) -> list[np.ndarray]:
    """Places in groups. Plain numbers are one, so that a few words among a million of them are soon found."""
    if not spelling.is_text(cells.type):
        return [np.arange(len(cells))]
    is_plain = pc.match_substring_regex(cells, r"^-?\d+(\.\d+)?$").fill_null(False).to_numpy(zero_copy_only=False)
    return [places for places in (np.flatnonzero(is_plain), np.flatnonzero(~is_plain)) if len(places)]
