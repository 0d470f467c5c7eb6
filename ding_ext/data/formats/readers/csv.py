"""CSV of one's own, with any usual separator and encoding, and whatever stands above the header."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
from pyarrow import csv as arrow_csv

from ding_ext.data.episodes.columns import BLOCK_BYTES
from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats.readers import arrow
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.names import plan_for, recognises
from ding_ext.data.formats.readers.records import open_text
from ding_ext.data.formats.sniff import text_of
from ding_ext.errors import DataError

_SEPARATORS = ",;\t|"
_MOST_LINES_ABOVE = 100
_NOTHING = ' \t\r\n,;|"\x1a\xa0\ufeff'


@dataclass(frozen=True)
class _Header:
    index: int
    line: str
    separator: str
    names: list[str]


def matches(source: LogFile) -> bool:
    lines = text_of(source.head).splitlines()[:_MOST_LINES_ABOVE]
    return any(len(re.findall(f"[{_SEPARATORS}]", line)) >= 2 or recognises(line.split(), {}) >= 3 for line in lines)


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    with open_text(source) as file:
        header = _find_header([file.readline(BLOCK_BYTES) for _ in range(_MOST_LINES_ABOVE)], options)
        plan = plan_for(header.names, options)
        file.seek(0)
        for _ in range(header.index + 1):
            file.readline()
        first_row = 0
        for lines in _blocks(file, header):
            rows = _parse(lines, header)
            columns = {name: column.combine_chunks() for name, column in zip(header.names, rows.columns, strict=False)}
            yield arrow.piece(plan, columns, options, first_row, untyped=True)
            first_row += len(rows)


def _split(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line.strip("\r\n\ufeff")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _find_header(lines: list[str], options: Options) -> _Header:
    """The line and separator that give the most known names; failing that, the most words."""
    # A title has spaces too, so they separate cells only where nothing else does.
    separators = _SEPARATORS if any(len(re.findall(f"[{_SEPARATORS}]", line)) >= 2 for line in lines) else " "
    candidates = [
        _Header(index, line, separator, _split(line.lstrip("# ") if line.startswith("#") else line, separator))
        for index, line in enumerate(lines)
        for separator in separators
        if separator in line
    ]
    known = max(candidates, key=lambda each: (recognises(each.names, options.columns), len(each.names)))
    if recognises(known.names, options.columns):
        return known
    return max(candidates, key=lambda each: sum(bool(re.match(r"[^\W\d]", name)) for name in each.names))


def _blocks(file: IO[str], header: _Header) -> Iterator[list[str]]:
    """Rows of data: without empty ones, comments, and the header again where files were joined."""
    again = header.line.strip(_NOTHING)
    while lines := file.readlines(BLOCK_BYTES):
        quotes = sum(line.count('"') for line in lines)
        while quotes % 2 and (line := file.readline()):  # a quoted cell runs over the block's end
            lines.append(line)
            quotes += line.count('"')
        kept, inside = [], False
        for line in lines:
            if inside or (line.strip(_NOTHING) not in ("", again) and not line.startswith(("#", "```"))):
                kept.append(line)
                inside ^= line.count('"') % 2 == 1
        if kept:
            yield kept


def _parse(lines: list[str], header: _Header) -> pa.Table:
    separator, text = header.separator, "".join(lines).rstrip("\x1a")
    if separator == " ":
        text = re.sub(r"(?m)^ +| +$|(?<= ) +", "", text)
    elif f'{separator} "' in text:
        text = re.sub(rf'{re.escape(separator)} +"', f'{separator}"', text)
    # Spreadsheets add and drop empty cells at the end, of the header or of the rows.
    named = max(index for index, name in enumerate(header.names, 1) if name)
    first = next(csv.reader(io.StringIO(text[: 1 << 17]), delimiter=separator), [])
    width = len(first) if len(first) >= named and not "".join(first[named:]).strip() else len(header.names)
    wrong: list[Any] = []

    def refuse(row: Any) -> str:
        wrong.append(row)
        return "skip"

    names = [str(index) for index in range(width)]
    content = text.encode() + b"\n"
    rows = arrow_csv.read_csv(
        pa.py_buffer(content),
        arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
        arrow_csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=refuse),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    if wrong:
        raise DataError(
            f"The row {wrong[0].text[:60]!r} has {wrong[0].actual_columns} cells, and the header has {named}."
        )
    return rows


READER = Reader("CSV table", matches, read, untyped=True)
