"""From what a user passes to `predict` to observations as the log held them, and the mask."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ding_ext.data.episodes.recoding import places_in
from ding_ext.data.formats.readers import cells, frame
from ding_ext.data.formats.readers.arrow import array_of
from ding_ext.data.formats.readers.values import numbers_or_gaps, plain, values
from ding_ext.errors import DataError, suggestion, warn
from ding_ext.spec import masks
from ding_ext.spec.spec import MASK, UNSEEN, Feature, Spec, tidy
from ding_ext.tree import Tree, leaves, stack_rows

FILL_IT_IN = "Fill it in."


def observations_and_mask(given: Any, schema: Spec, actions: int) -> tuple[Tree, np.ndarray | None]:
    """`actions` is the number of discrete ones. A mask inside the observation is left there."""
    given = given.to_pydict() if isinstance(given, pa.Table | pa.RecordBatch) else given
    is_records = (
        isinstance(given, list | tuple if schema.table else list) and bool(given) and isinstance(given[0], Mapping)
    )
    if is_records and not schema.table:
        given = stack_rows(given, np.stack)
    elif is_records:
        given = {name: [row.get(name) for row in given] for name in {name: None for row in given for name in row}}
    elif frame.is_frame(given) and schema.table and _named_like(given.columns, schema):
        given = frame.columns_of(given)
    elif type(given).__name__ == "Series" and schema.table and _named_like(given.index, schema):
        given = given.to_dict()
    has_mask = schema.mask not in (None, f"obs/{MASK}")
    if not isinstance(given, Mapping) or not (schema.table or (has_mask and "obs" in given)):
        if has_mask and schema.mask != MASK:
            raise DataError(f"The policy needs its mask, {schema.mask}. Pass a DataFrame or a dict with that column.")
        if has_mask:
            warn(f"With no mask every action counts as allowed. Pass {{'obs': observations, '{MASK}': flags}}.")
        return given, None
    if schema.table and isinstance(given.get("obs"), Mapping) and given.keys() == {"obs", MASK}:
        given = {**given["obs"], MASK: given[MASK]}  # an environment's columns, and the mask of its info
    columns = _Columns(given, schema)
    whole = "obs" in given and not any(feature.name in columns for feature in schema.features if schema.table)
    obs = given["obs"] if whole else _features(columns, schema)
    return obs, _mask(columns, schema, list(schema.choices or range(actions))) if has_mask else None


def has_own_mask(row: Mapping[str, Any], schema: Spec) -> bool:
    names = {tidy(str(name)) for name in row}
    return any(tidy(str(name)) in names for name in (schema.mask, MASK, *schema.mask_columns))


def refuse_strange_values(obs: Tree, schema: Spec) -> None:
    """Refuse NaN where training had none, and infinity anywhere. Warn of the id of a state that it never had."""
    by_name = {feature.name: feature for feature in schema.features}
    for name, tensor in leaves(obs, "obs").items():
        parts = [(by_name.get(name, Feature(name)), tensor)]
        if schema.table and len(schema.features) > 1:
            parts = [(feature, tensor[..., span]) for feature, span in schema.spans()]
        elif schema.table:
            parts = [(schema.features[0], tensor)]
        for feature, part in parts:
            numbers = part.numpy()
            if (
                numbers.dtype.kind == "f"
                and (wrong := np.isinf(numbers) if feature.gaps else ~np.isfinite(numbers)).any()
            ):
                raise DataError(
                    f"{feature.name} has {numbers[wrong][0]} in row {wrong.nonzero()[0][0]}, and had no such gap in "
                    f"training. {FILL_IT_IN}"
                )
            if feature.categories and not feature.is_text and (new := ~np.isin(numbers, feature.codes)).any():
                warn(feature.unseen(numbers[new][0].item()))


def refuse_empty_rows(mask: np.ndarray, rows: int, actions: list[Any]) -> None:
    if len(mask) != rows:
        raise DataError(f"The mask has {len(mask)} rows, and the observations have {rows}.")
    if (empty := ~mask.any(1)).any():
        raise DataError(f"Row {empty.argmax()} allows none of the policy's actions: {', '.join(map(str, actions))}.")


def _named_like(names: Any, schema: Spec) -> bool:
    """A frame is taken as an array only if it has no names, or the policy has one vector and none for its parts."""
    if len(schema.features) == 1 and schema.features[0].shape:
        return tidy(schema.features[0].name) in (tidy(str(name)) for name in names)
    return schema.has_text_or_gaps or any(isinstance(name, str) for name in names)


class _Columns:
    def __init__(self, given: Mapping[Any, Any], schema: Spec) -> None:
        exact = {feature.name for feature in schema.features}
        self._given = {**{tidy(str(name)): cells for name, cells in given.items() if name not in exact}, **given}
        self._taken, self.names = exact, list(map(str, given))
        present = [(self._cells(each.name), len(each.shape)) for each in schema.features if each.name in self]
        lengths = [len(column) for column, depth in present if _depth(column) > depth]
        #: None where each value is one cell, and not a column of them.
        self._rows = max(lengths) if lengths else None if present and schema.table else 0

    def __contains__(self, name: str) -> bool:
        return name in self._given or (tidy(name) in self._given and tidy(name) not in self._taken)

    def _cells(self, name: str) -> Any:
        column = self._given[name if name in self._given else tidy(name)]
        return list(column.values()) if isinstance(column, Mapping) else column  # as DataFrame.to_dict gives them

    def __getitem__(self, name: str) -> Any:
        """A single value among columns stands for every row."""
        if name not in self:
            raise DataError(f"The policy needs a column {name}.{suggestion(name, self.names)} It got: {self.names}.")
        column = self._cells(name)
        return [column] if self._rows is None else column if _depth(column) else [column] * self._rows


def _depth(cell: Any) -> int:
    if isinstance(cell, str) or not np.iterable(cell):
        return 0
    return 1 + _depth(next(iter(cell), None))


def _features(columns: _Columns, schema: Spec) -> np.ndarray:
    parts = [_feature(feature, columns[feature.name]) for feature in schema.features]
    if len(lengths := {len(part) for part in parts}) > 1:
        raise DataError(f"The columns differ in length: {sorted(lengths)}.")
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([part[:, None] if part.ndim == 1 else part for part in parts], axis=-1)


def _feature(feature: Feature, column: Any) -> np.ndarray:
    column = column.numpy() if hasattr(column, "detach") else column
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf" and not feature.is_text:
        return column
    array = plain(array_of(column))
    if not feature.shape and pa.types.is_nested(array.type):
        raise DataError(f"Column {feature.name} takes one value a row. Stacked frames go in an array, as `obs`.")
    if feature.is_text:
        encoded = cells.trimmed(array.cast(pa.string()).fill_null("")).dictionary_encode()
        labels = encoded.dictionary.to_pylist()
        places = places_in(feature.categories, labels)
        if "" in labels and "" not in feature.categories:
            raise DataError(f"Column {feature.name} has a gap, and had none in training.")
        if (places == UNSEEN).any():
            warn(feature.unseen(labels[places.argmin()]))
        return places[encoded.indices.to_numpy()].astype(np.float64)
    return values(feature.name, array) if feature.shape else numbers_or_gaps(feature.name, array)


def _mask(columns: _Columns, schema: Spec, choices: list[Any]) -> np.ndarray:
    name = str(schema.mask)
    if name not in columns and MASK not in columns and schema.mask_columns:
        numbers = np.stack([_feature(Feature(each), columns[each]) for each in schema.mask_columns], 1)
        if (wrong := ~np.isin(numbers, (0, 1))).any():
            raise DataError(f"Column {schema.mask_columns[wrong.any(0).argmax()]} needs a flag in every row.")
        flags, order = np.asarray(numbers != 0), schema.mask_order
    else:
        order = schema.mask_order if name in columns and not schema.mask_lists else ()  # else that of the choices
        given = columns[MASK if name not in columns and MASK in columns else name]
        rows = [masks.items_of(cell, choices) for cell in (given.tolist() if hasattr(given, "tolist") else given)]
        (listed, unknown), found = masks.as_labels(rows, choices), masks.as_flags(rows)
        repeats = any(len(set(row)) < len(row) for row in rows)
        if found is None or (schema.mask_lists and not unknown and not repeats):
            return listed
        flags = found
    if flags.shape[1] <= max(order, default=0) or (not order and flags.shape[1] != len(choices)):
        raise DataError(f"The mask has {flags.shape[1]} flags, and the policy has {len(choices)} actions.")
    return flags[:, list(order)] if order else flags
