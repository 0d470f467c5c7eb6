"""From the Arrow columns of a table to a piece."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats.readers import cells
from ding_ext.data.formats.readers.base import DEEPEST, Options
from ding_ext.data.formats.readers.names import Plan, tidy
from ding_ext.data.formats.readers.safe_pickle import PACKED, unpack
from ding_ext.data.tree import Tree, leaves, map_tree, stack_rows
from ding_ext.errors import DataError


def piece(plan: Plan, columns: Mapping[str, Any], options: Options, first_row: int, untyped: bool = False) -> Piece:
    """`untyped` is for text formats, where 1 and 1.0 are one number: a column's type must not follow its spelling."""
    texts = [columns[name] for name in plan.used if name in columns and cells.is_text(columns[name].type)]
    decimal_comma = any(map(cells.shows_decimal_comma, texts))

    def column(name: str) -> Tree:
        array = columns[name]
        if name == plan.sources.get("episode"):
            return _ids(name, array, first_row)
        if cells.is_text(array.type) and len(array) and str(array[0]).startswith(PACKED):
            return stack_rows([unpack(text, options.trust_pickle) for text in array.to_pylist()], np.stack)
        try:
            return values(name, array, first_row, decimal_comma)
        except DataError:
            if name == plan.sources.get("step"):  # a time of day, say, which says nothing that is needed
                return np.full(len(array), np.nan)
            raise

    found = plan.piece(column)
    further = further_columns(plan.further, column, options)
    if untyped:
        found.update({name: _as(np.float32, found[name]) for name in ("obs", "next_obs", "action") if name in found})
        further = _as(np.float64, further)
    return {**further, **found}


def further_columns(names: Sequence[str], column: Callable[[str], Tree], options: Options) -> Piece:
    """Those that hold a finite number in every row go on into batches."""
    kept = {}
    for name in names:
        if tidy(name).startswith(("unnamed", "index_level")):  # the index that pandas writes
            continue
        try:
            found = column(name)
        except DataError:
            found = np.array(np.nan)
        if all(leaf.dtype.kind in "biuf" and np.isfinite(leaf).all() for leaf in leaves(found).values()):
            kept[tidy(name)] = found
        else:
            options.notes.append(f"Column {name} is left out, as it does not hold a number in every row.")
    if "weight" in kept:
        options.notes.append("DI-engine's policies weigh each row's loss by the column `weight`. Rename it otherwise.")
    return kept


def values(name: str, array: Any, first_row: int = 0, decimal_comma: bool = False, keep_text: bool = False) -> Tree:
    """Structs as dicts, lists as further axes, and text as the numbers that it spells."""

    def convert(array: Any, shape: tuple[int, ...], depth: int) -> Tree:
        if depth > DEEPEST:
            raise DataError(f"Column {name} nests more than {DEEPEST} deep.")
        per_row = int(np.prod(shape[1:]))

        def row_of(index: int) -> int:
            return first_row + index // max(per_row, 1)

        array = _plain(array)
        if array.null_count:
            raise DataError(f"Column {name} has no value at row {row_of(pc.index(array.is_null(), True).as_py())}.")
        if pa.types.is_struct(array.type):
            parts = zip(array.type, array.flatten(), strict=True)
            return {field.name: convert(part, shape, depth + 1) for field, part in parts}
        if cells.is_text(array.type) and not keep_text:
            array = cells.parse(array, decimal_comma, lambda index: f"Column {name}, at row {row_of(index)},")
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


def _plain(array: Any) -> pa.Array:
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if isinstance(array, pa.ExtensionArray):
        return array.storage
    if pa.types.is_dictionary(array.type):
        return array.dictionary_decode()
    return array.cast(pa.float64()) if pa.types.is_decimal(array.type) else array


def _ids(name: str, array: Any, first_row: int) -> np.ndarray:
    """As text, so that 7, 7.0 and "7" are one id in whichever file or block they stand."""
    array = _plain(array)
    ids = pc.replace_substring_regex(cells.trimmed(array.cast(pa.string())), r"^(\d+)[.,]0+$", r"\1")
    if (blank := pc.index(pc.fill_null(pc.is_in(ids, pa.array(["", "nan", None])), True), True).as_py()) >= 0:
        raise DataError(f"Column {name} has no value at row {first_row + blank}.")
    return ids.to_numpy(zero_copy_only=False).astype(str)


def _as(dtype: type, tree: Tree) -> Tree:
    return map_tree(lambda leaf: leaf.astype(dtype) if leaf.dtype.kind in "biu" else leaf, tree)
