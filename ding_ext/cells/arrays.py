"""From lists and DataFrames to Arrow columns, and from those to numpy arrays."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ding_ext.cells import spelling
from ding_ext.errors import DataError
from ding_ext.limits import check_depth
from ding_ext.tree import Tree


def values(
    name: str, array: Any, first_row: int = 0, decimal_comma: bool | None = None, keep_text: bool = False
) -> Tree:
    """Structs as dicts, lists as further axes, and text as the numbers that it spells."""

    def convert(array: Any, shape: tuple[int, ...], depth: int) -> Tree:
        check_depth(depth, f"Column {name} nests")
        per_row = int(np.prod(shape[1:]))

        def row_of(index: int) -> int:
            return first_row + index // max(per_row, 1)

        array = plain(array)
        if array.null_count:
            raise DataError(f"Column {name} has no value at row {row_of(pc.index(array.is_null(), True).as_py())}.")
        if pa.types.is_struct(array.type):
            parts = zip(array.type, array.flatten(), strict=True)
            return {field.name: convert(part, shape, depth + 1) for field, part in parts}
        if spelling.is_text(array.type) and not keep_text:
            array = spelling.parse(array, decimal_comma, lambda index: f"Column {name}, at row {row_of(index)},")
            return convert(array, shape, depth + 1)
        if hasattr(array.type, "value_type"):
            lengths = pc.list_value_length(array).to_numpy()
            width = int(lengths[0]) if len(lengths) else 0
            if (other := lengths != width).any():
                place = int(other.argmax())
                raise DataError(
                    f"Column {name} has {lengths[place]} values at row {row_of(place)}, and {width} before."
                )
            return convert(array.flatten(), (*shape, width), depth + 1)
        return array.to_numpy(zero_copy_only=False).reshape(shape)

    if isinstance(array.type, pa.FixedShapeTensorType):
        return convert(array, (len(array),), 0).reshape(len(array), *array.type.shape)
    return convert(array, (len(array),), 0)


def numbers_or_gaps(name: str, array: pa.Array, first_row: int = 0, decimal_comma: bool | None = None) -> np.ndarray:
    """A column of single numbers, with NaN for the missing ones."""
    gaps = spelling.is_gap(array)
    if gaps.all():
        return np.full(len(array), np.nan)
    if not gaps.any():
        return values(name, array, first_row, decimal_comma)
    filled = array.take(np.where(gaps, gaps.argmin(), np.arange(len(array))))
    return np.where(gaps, np.nan, values(name, filled, first_row, decimal_comma))


def plain(array: Any) -> pa.Array:
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if isinstance(array, pa.ExtensionArray):
        return array.storage
    if pa.types.is_dictionary(array.type):
        return plain(array.dictionary_decode())
    if str(array.type) == "string_view":
        return array.cast(pa.large_string())
    return array.cast(pa.float64()) if pa.types.is_decimal(array.type) else array


def array_of(cells: Any) -> pa.Array:
    """From a list or a pandas Series. Values of mixed types, such as 0 beside false, are read as their text."""
    if getattr(getattr(cells, "dtype", None), "name", "").startswith("period"):  # Arrow would give their numbers
        cells = np.asarray(cells.array.to_timestamp())
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError):
        items = (cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell for cell in cells)
        return pa.array([cell if isinstance(cell, str | None) else json.dumps(cell, default=str) for cell in items])


def is_frame(data: object) -> bool:
    """Whether it is a pandas DataFrame. pandas is not imported for that, as it is slow to load."""
    return any(kind.__name__ == "DataFrame" and kind.__module__.startswith("pandas") for kind in type(data).__mro__)


def columns_of(frame: Any) -> dict[str, Any]:
    """A DataFrame's columns. An index with a name, such as a timestamp, counts as one."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return {str(name): column for name, column in (frame.reset_index(named) if named else frame).items()}
