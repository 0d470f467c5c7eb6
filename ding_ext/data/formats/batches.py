"""A table's rows in batches, with no roles, and in bounded memory. A log goes through `load.py` instead."""

import csv
import io
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ding_ext.cells import spelling
from ding_ext.cells.arrays import array_of
from ding_ext.data.formats import sniff
from ding_ext.data.formats.files import log_files
from ding_ext.data.formats.load import blaming
from ding_ext.data.formats.paths import Paths
from ding_ext.data.formats.readers import csv as csv_reader
from ding_ext.data.formats.readers import excel, json_lines, nested, parquet, sql
from ding_ext.data.formats.readers.base import LogFile, Options
from ding_ext.data.formats.readers.records import json_records
from ding_ext.data.formats.readers.text import open_text
from ding_ext.errors import DataError
from ding_ext.limits import COLUMNS
from ding_ext.spec.columns import UNREAD
from ding_ext.spec.labels import tidy

_CHARACTERS, _CELLS, _RECORDS = 1 << 22, 1 << 20, 4096
#: A number such as 1.250,5 or 0,5.
_WITH_A_COMMA = r"^\s*[-+]?([1-9]\d{0,2}(\.\d{3})+(,\d+)?|\d*,\d+([eE][-+]?\d+)?)\s*$"


def batches_of(
    paths: Paths,
    columns: Collection[str] = (),
    numbers: Collection[str] = (),
    subset: str | None = None,
    query: str | None = None,
) -> Iterator[pa.Table]:
    """The cells of a CSV file stay text. Where a line is no row, the column UNREAD says why.

    `columns` are some that it should have, which tell a header from a title. The `numbers` may have decimal commas.
    """
    options = Options({"obs": list(columns)}, subset=subset, query=query)
    for source in log_files(paths):
        with blaming(source.name, "a table"):
            for table in _tables(source, options, {tidy(name) for name in numbers}):
                for name, value in nested.partition_of(source.name).items():
                    if name not in table.schema.names:
                        table = table.append_column(name, pa.repeat(value, len(table)))
                size = max(_CELLS // max(table.num_columns, 16), 1)
                yield from (table.slice(start, size) for start in range(0, max(len(table), 1), size))


def _tables(source: LogFile, options: Options, numbers: set[str]) -> Iterator[pa.Table]:
    if sql.SERVER.matches(source) or sql.FILE.matches(source):
        yield from map(pa.table, sql.blocks(source, options.query))
    elif excel.matches(source):
        with excel.sheet_of(source, options) as sheet:
            yield from _from_csv(sheet, options, numbers)
    elif parquet.OWN.matches(source) or parquet.ARROW.matches(source):
        yield from (pa.Table.from_batches([batch]) for batch in parquet.batches(source))
    elif json_lines.READER.matches(source):
        yield from _from_json(source)
    elif sniff.text_of(source.head):
        yield from _from_csv(source, options, numbers)
    else:
        raise DataError("It is no table. Give CSV, JSON Lines, Parquet, Arrow, a workbook or a database.")


def _from_json(source: LogFile) -> Iterator[pa.Table]:
    """A key that a line lacks is a gap, as in a log."""
    records = json_lines.steps_in(json_records(source, lambda error: {UNREAD: str(error)}))
    names: dict[str, None] = {}
    while block := [record for _, record in islice(records, _RECORDS)]:
        names.update({name: None for record in block for name in record})
        COLUMNS.check(len(names), "It has more than {} columns.")
        yield pa.table({name: array_of([record.get(name) for record in block]) for name in names})


def _from_csv(source: LogFile, options: Options, numbers: set[str]) -> Iterator[pa.Table]:
    with open_text(source) as file:
        names, separator, start = csv_reader.header_of(file, options)
        if twice := [name for name in names if names.count(name) > 1 and name]:
            raise DataError(f"It has several columns named {twice[0]!r}.")
        names = [name or f"column_{place}" for place, name in enumerate(names)]
        numeric, commas = [name for name in names if tidy(name) in numbers], set[str]()
        yield pa.table({name: pa.array([], pa.string()) for name in names})
        for text in csv_reader.blocks(start + file.read(_CHARACTERS) + file.readline(), file, _CHARACTERS):
            table = _parsed(text, names, separator)
            if separator != "," or '"' in text:
                commas.update(name for name in numeric if name not in commas and _has_commas(table[name]))
            for name in numeric if commas and separator == ";" else commas:
                table = table.set_column(names.index(name), name, _with_points(table[name]))
            yield table


def _parsed(text: str, names: list[str], separator: str) -> pa.Table:
    """Arrow parses a block that holds nothing but rows, and Python's csv module any other."""
    if separator != " " and not ('"' in text and f'{separator} "' in text):
        try:
            return pa.csv.read_csv(
                pa.BufferReader(content := text.encode()),
                pa.csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
                pa.csv.ParseOptions(delimiter=separator, newlines_in_values='"' in text),
                pa.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            pass
    lines = map(str.strip, io.StringIO(text)) if separator == " " else io.StringIO(text)
    rows: list[list[Any]] = []
    for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        if len(row) >= len(names) and not "".join(row[len(names) :]).strip():
            rows.append([*row[: len(names)], None])
        elif "".join(row).strip(" \x1a") and not (len(row) == 1 and row[0].startswith("#")):
            reason = f"The row has {len(row)} cells, and the header has {len(names)}."
            rows.append([*(row + [""] * len(names))[: len(names)], reason])
    columns = [*names, UNREAD]
    return pa.table({name: pa.array([row[at] or None for row in rows], pa.string()) for at, name in enumerate(columns)})


def _has_commas(cells: pa.ChunkedArray) -> bool:
    """One stray cell does not change how the others are read."""
    if not any(b"," in bytes(chunk.buffers()[2] or b"") for chunk in cells.chunks):
        return False
    commas = pc.sum(pc.match_substring(cells, ",")).as_py() or 0
    if not commas or commas <= pc.sum(pc.match_substring_regex(cells, r"^[^,]*\.(\d{0,2}|\d{4,})$")).as_py():
        return False
    return bool(spelling.has_decimal_commas(cells.combine_chunks().drop_null()))


def _with_points(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    cells = spelling.bare(cells)
    plain = pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", ".")
    return pc.if_else(pc.match_substring_regex(cells, _WITH_A_COMMA), plain, cells)
