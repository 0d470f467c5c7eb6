"""Writes a table batch by batch, as CSV, JSON Lines or Parquet. A spreadsheet runs none of a CSV file's text."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from ding_ext.cells import spelling
from ding_ext.cells.arrays import plain
from ding_ext.errors import DataError, SettingError

#: Where a spreadsheet would begin a formula: at a cell's start, also if it splits lines at another separator.
_FORMULA = r"(^|[;\t\r\n])([\s\"]*[=+\-@])"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_KINDS = {".csv": ",", ".tsv": "\t", ".jsonl": "", ".parquet": ""}


def as_text(cells: Any) -> Any:
    """A text, or an Arrow array of them, with an apostrophe before any formula. Our readers take it off again.

    An array may be a CSV file's column of numbers, so a number in it stays as it is.
    """
    if isinstance(cells, str):
        return re.sub(_FORMULA, r"\1'\2", cells)
    content = bytes(cells.buffers()[2] or b"")
    if not any(mark in content for mark in b"=+-@"):
        return cells
    is_formula = pc.and_not(pc.match_substring_regex(cells, _FORMULA), pc.match_substring_regex(cells, _NUMBER))
    is_formula = is_formula.fill_null(False)
    return pc.replace_with_mask(
        cells, is_formula, pc.replace_substring_regex(cells.filter(is_formula), _FORMULA, r"\1'\2")
    )


def kind_of(target: Path) -> str:
    kind = Path(target.name.lower().removesuffix(".gz")).suffix
    if kind not in _KINDS or target.name.lower().endswith(".parquet.gz"):
        raise SettingError(f"Name a .csv, .tsv, .jsonl or .parquet file, not {target.name}. Text may end in .gz too.")
    return kind


def write_table(target: Path, batches: Iterable[pa.Table]) -> None:
    """The batches have the same columns."""
    kind, writer = kind_of(target), None
    with ExitStack() as stack:
        file = stack.enter_context(pa.output_stream(str(target), "gzip" if target.suffix.lower() == ".gz" else None))
        for number, batch in enumerate(batches):
            if kind == ".jsonl":
                file.write("".join(f"{_as_json(row)}\n" for row in batch.to_pylist()).encode())
            elif kind == ".parquet":
                fields = [each.with_type(pa.string()) if each.type == pa.null() else each for each in batch.schema]
                options = {"use_dictionary": _repetitive(batch), "write_statistics": False}
                writer = writer or stack.enter_context(pq.ParquetWriter(file, pa.schema(fields), **options))
                writer.write_table(_as_before(batch, writer.schema))
            else:
                cells = pa.table(list(map(_as_cells, batch.columns)), list(map(as_text, batch.schema.names)))
                pa.csv.write_csv(cells, file, pa.csv.WriteOptions(include_header=not number, delimiter=_KINDS[kind]))


def _repetitive(batch: pa.Table) -> list[str]:
    """The columns that gain by a dictionary. Trying one for ids would take half of the time."""
    plain_columns = [each.name for each in batch.schema if spelling.is_text(each.type) or each.type == pa.float64()]
    return [name for name in plain_columns if len(batch[name][:1000].unique()) < 500]


def _as_cells(column: pa.ChunkedArray) -> pa.Array:
    """Decimals and ids of 16 bytes keep every digit."""
    cells = column.combine_chunks() if pa.types.is_decimal(column.type) else plain(column)
    if pa.types.is_binary(cells.type) or pa.types.is_fixed_size_binary(cells.type) or pa.types.is_nested(cells.type):
        cells = pa.array(
            [None if cell is None else _as_json(cell).strip('"') for cell in cells.to_pylist()], pa.string()
        )
    return as_text(cells) if spelling.is_text(cells.type) else cells


def _as_json(value: Any) -> str:
    if isinstance(value, dict):  # JSON has no NaN
        value = {
            key: None if isinstance(each, float) and not math.isfinite(each) else each for key, each in value.items()
        }
    return json.dumps(value, ensure_ascii=False, default=lambda each: each.hex() if type(each) is bytes else str(each))


def _as_before(batch: pa.Table, schema: pa.Schema) -> pa.Table:
    try:
        return batch.cast(schema)
    except pa.ArrowException as error:
        raise DataError(f"A column changes its type on the way, which Parquet cannot ({error}). Write CSV.") from None
