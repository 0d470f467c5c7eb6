"""Tables: mappings of equally long numpy arrays, which may nest. Streams and TrainingData hold their rows so."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ding_ext.errors import DataError
from ding_ext.tree import Tree, leaves, map_named, map_tree, stack_rows

Table = dict[str, Tree]
#: The one key of a table whose rows are tuples. Its batches are lists of columns, as a DataLoader's are.
TUPLES = "tuple"


def table_of(columns: Any) -> Table:
    """Check a user's batch and turn it into a table. Keys such as `obs/arm` are nested, and tensors become arrays."""
    columns = columns.json() if hasattr(columns, "json") else columns  # a treetensor
    if isinstance(columns, list | tuple | Iterator):
        columns = _columns_of(list(columns))
    if not isinstance(columns, Mapping) or not columns:
        raise DataError(f"A batch is a mapping from names to columns, not {columns!r:.60}.")
    table = map_named(_column, _nested(columns))
    lengths = {name: len(values) for name, values in leaves(table).items()}
    if name := next((name for name, length in lengths.items() if length != rows_in(table)), None):
        raise DataError(f"Column {name} has {lengths[name]} rows, and {next(iter(lengths))} has {rows_in(table)}.")
    return table


def as_given(table: Table) -> Any:
    """A table of tuple rows as a list of columns, and any other as it is."""
    return list(table[TUPLES]) if table.keys() == {TUPLES} else table


def _columns_of(items: list[Any]) -> Table:
    """From rows, each a tuple, a list or a mapping; or from the columns of such tuples."""
    if not items:
        return {TUPLES: (np.zeros(0),)}
    if not all(isinstance(item, type(items[0])) and isinstance(item, tuple | list | Mapping) for item in items):
        return {TUPLES: tuple(items)}
    rows = [item if isinstance(item, Mapping) else {TUPLES: tuple(item)} for item in items]
    try:
        return stack_rows(
            rows, lambda values: [each.numpy(force=True) if hasattr(each, "numpy") else each for each in values]
        )
    except (ValueError, KeyError, TypeError):
        raise DataError("Its rows do not all have the same parts.") from None


def _nested(columns: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, values in columns.items():
        *path, last = str(key).split("/")
        place = nested
        for part in path:
            place = place.setdefault(part, {})
            if not isinstance(place, dict):
                raise DataError(f"There is both a column {part} and a column {key} inside it.")
        place[last] = _nested(values) if isinstance(values, Mapping) else values
    return nested


def _column(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
        array = np.stack(list(array)) if array.dtype == object and array.ndim and len(array) else array  # Arrow's lists
    except ValueError:
        raise DataError(f"Column {name} has rows of different shapes.") from None
    if array.ndim == 0:
        raise DataError(f"Column {name} is a single value. Give batches, not single rows.")
    if array.dtype.kind not in "biuf":
        raise DataError(f"Column {name} holds values that are not numbers.")
    dtype = np.float32 if array.dtype == np.float64 else array.dtype.newbyteorder("=")
    array = array.astype(np.int64 if array.dtype.kind == "u" and array.itemsize > 1 else dtype, copy=False)
    if array.dtype.kind == "f" and array.size and not np.isfinite([array.min(), array.max()]).all():
        place = np.unravel_index(np.isfinite(array).argmin(), array.shape)
        raise DataError(f"Column {name} has {array[place]} at row {place[0]}.")
    return array


def rows_in(table: Tree) -> int:
    while isinstance(table, Mapping | tuple):
        table = next(iter(table.values() if isinstance(table, Mapping) else table))
    return len(table)


def bytes_in(table: Tree) -> int:
    return sum(values.nbytes for values in leaves(table).values())


def joined(tables: Sequence[Table]) -> Table:
    if len(tables) == 1:
        return tables[0]
    for index, table in enumerate(tables):
        require_same_layout(layout(tables[0]), layout(table), "batch 0", f"batch {index}")
    return stack_rows(list(tables), np.concatenate)


def taken(table: Table, rows: np.ndarray) -> Table:
    return map_tree(lambda values: values.take(rows, axis=0), table)


def layout(columns: Tree) -> dict[str, str]:
    return {name: f"{column.dtype}{list(column.shape[1:])}" for name, column in leaves(columns).items()}


def require_same_layout(first: dict[str, str], second: dict[str, str], first_name: str, second_name: str) -> None:
    for name in {**first, **second}:
        if first.get(name) != second.get(name):
            raise DataError(
                f"Column {name} is {first.get(name, 'missing')} in {first_name} "
                f"and {second.get(name, 'missing')} in {second_name}."
            )
