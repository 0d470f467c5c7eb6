"""CSV of one's own, with any usual separator, and whatever stands above the header."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

import pyarrow as pa

from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats.readers import arrow
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.names import plan_for, recognises
from ding_ext.data.formats.readers.text import open_text
from ding_ext.data.formats.sniff import text_of
from ding_ext.errors import DataError

_SEPARATORS = ",;\t|"
_MOST_LINES_ABOVE = 100
_CELLS_A_BLOCK = 1 << 19
_NOTHING = " \t\r\n\x1a\xa0\ufeff"


def matches(source: LogFile) -> bool:
    lines = text_of(source.head).splitlines()[:_MOST_LINES_ABOVE]
    return any(_has_cells(line) or recognises(line.split(), {}) >= 3 for line in lines)


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    with open_text(source) as file:
        above = list(islice(file, _MOST_LINES_ABOVE))
        place, separator, names = _header(above, options)
        plan, first_row = plan_for(names, options), 0
        rows = _rows(chain(above[place + 1 :], file), separator, names, names[0] in plan.sources.get("episode", ()))
        while block := list(islice(rows, max(_CELLS_A_BLOCK // len(names), 1))):
            columns = dict(
                zip(names, (pa.array(cells, pa.string()) for cells in zip(*block, strict=True)), strict=True)
            )
            yield arrow.piece(plan, columns, options, first_row, untyped=True)
            first_row += len(block)


def _has_cells(line: str) -> bool:
    return len(re.findall(f"[{_SEPARATORS}]", line)) >= 2


def _header(lines: list[str], options: Options) -> tuple[int, str, list[str]]:
    """Return the line, separator and names that have the most known names; failing that, the most words."""
    # A title has spaces too, so they separate cells only where nothing else does.
    separators = _SEPARATORS if any(map(_has_cells, lines)) else " "
    candidates = [
        (place, separator, _names(line.lstrip("# \ufeff")[: csv.field_size_limit()], separator))
        for place, line in enumerate(lines)
        for separator in separators
        if separator in line
    ]
    known = max(candidates, key=lambda each: (recognises(each[2], options.columns), len(each[2])))
    if recognises(known[2], options.columns):
        return known
    return max(candidates, key=lambda each: sum(bool(re.match(r"[^\W\d]", name)) for name in each[2]))


def _names(line: str, separator: str) -> list[str]:
    """Without the empty cells that a spreadsheet leaves at the end."""
    names = [cell.strip() for cell in next(csv.reader([line.rstrip()], delimiter=separator, skipinitialspace=True), [])]
    return names[: max((count for count, name in enumerate(names, 1) if name), default=0)]


def _rows(lines: Iterator[str], separator: str, names: list[str], id_first: bool) -> Iterator[list[str]]:
    """Leave out empty rows, comments, and the header again where files were joined."""
    width, first, above = len(names), names[0], ""
    reader = csv.reader(
        map(str.lstrip, lines) if separator == " " else lines, delimiter=separator, skipinitialspace=True
    )
    try:
        for row in reader:
            if not "".join(row).strip(_NOTHING):
                continue
            if len(row) > width and not "".join(row[width:]).strip(_NOTHING):
                del row[width:]
            if row[0].startswith(("#", "```")):
                is_row = len(row) == width and re.search(r"\d", "".join(row[1:]))
                if not is_row or (not id_first and re.fullmatch(r"[-+\d.,e ]+", above)):  # a row of numbers, taken out
                    continue
            if len(row) != width:
                raise DataError(
                    f"The row {separator.join(row)[:60]!r} has {len(row)} cells, and the header has {width}."
                )
            if first not in row[0] or [cell.strip(f"#{_NOTHING}") for cell in row] != names:
                above, row[-1] = row[0], row[-1].rstrip("\x1a")
                yield row
    except csv.Error as error:
        raise DataError(f"Line {reader.line_num} below the header cannot be read ({error}). Is a quote open?") from None


READER = Reader("CSV table", matches, read, untyped=True)
