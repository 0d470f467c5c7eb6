"""CSV of one's own, with any usual separator, and whatever stands above the header."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ding_ext.cells import spelling
from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats.readers import arrow, nested
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.names import USUAL, all_mapped, lacking, recognises
from ding_ext.data.formats.readers.plan import Plan
from ding_ext.data.formats.readers.text import open_text
from ding_ext.data.formats.sniff import text_of
from ding_ext.errors import DataError
from ding_ext.limits import COLUMNS
from ding_ext.spec.spec import MASK

_SEPARATORS = ",;\t|"
_MOST_LINES_ABOVE, _MOST_LINES_A_CELL = 100, 1000
#: A line is judged as a header by this much of it.
_HEADER_CHARACTERS = 10_000
#: A block has this many characters for each column, and counts as having at least and at most so many columns.
_BLOCK_CHARACTERS, _BLOCK_COLUMNS = 1 << 15, (100, 500)
_NOTHING = " \t\r\n\x1a\xa0\ufeff"


def matches(source: LogFile) -> bool:
    lines = text_of(source.head).splitlines()[:_MOST_LINES_ABOVE]
    has_two_columns = len(lines) > 2 and any(all(each in line for line in lines[:-1]) for each in _SEPARATORS)
    return has_two_columns or any(_has_cells(line) or recognises(line.split(), {}) >= 3 for line in lines)


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    with open_text(source) as file:
        names, separator, start = header_of(file, options)
        options.findings.semicolons |= separator == ";"
        parser, first_row = _Parser(names, separator, options), 0
        size = _BLOCK_CHARACTERS * sorted((*_BLOCK_COLUMNS, len(names)))[1]
        for text in blocks(start, file, size):
            columns = parser.columns(text)
            if '"' in text and len(columns[names[0]]) < text.count("\n") - 1:
                _require_no_rows_in_cells(columns, separator, len(names))
            if rows := len(columns[names[0]]):
                parser.plan = nested.plan_for_block(names, columns, rows, options)
                yield arrow.piece(parser.plan, columns, options, first_row, untyped=True)
                first_row += rows


def header_of(file: IO[str], options: Options) -> tuple[list[str], str, str]:
    """Return the columns' names, the separator, and the lines after the header that were read to find it."""
    above = list(islice(file, _MOST_LINES_ABOVE))
    place, separator = _header(above, options)
    names = _names(above[place], separator)
    COLUMNS.check(len(names), "It has more than {} columns.")
    return names, separator, "".join(above[place + 1 :])


def _require_no_rows_in_cells(columns: dict[str, pa.Array], separator: str, width: int) -> None:
    """Two stray quotes make one cell of all the rows between them."""
    for name, column in columns.items():
        if spelling.is_text(column.type) and not spelling.are_vectors(column):
            for cell in column.filter(pc.match_substring(column, "\n")).to_pylist():
                if len(lines := cell.split("\n")[1:]) > 1 and all(
                    line.count(separator) == width - 1 for line in lines[:-1]
                ):
                    raise DataError(
                        f"Column {name} has a cell that holds whole rows, from {cell[:40]!r}. Is a quote open?"
                    )


def _has_cells(line: str) -> bool:
    return len(re.findall(f"[{_SEPARATORS}]", line)) >= 2


def _header(lines: list[str], options: Options) -> tuple[int, str]:
    """Return the line and separator that give the most known names; failing that, the most words."""
    lines = [line[:_HEADER_CHARACTERS] for line in lines]
    # A title has spaces too, so they separate cells only where nothing else does.
    separators = _SEPARATORS if any(map(_has_cells, lines)) else f"{_SEPARATORS} "
    names = {
        (place, separator): _names(line, separator)
        for place, line in enumerate(lines)
        for separator in separators
        if separator in line and (not place or re.search(r"[^\W\de_]", line))
    }
    known = {key: recognises(each, options.columns) for key, each in names.items()}
    if any(known.values()):
        return max(names, key=lambda key: (known[key], len(names[key])))
    return max(names, key=lambda key: sum(bool(re.match(r"[^\W\d]", name)) for name in names[key]), default=(0, ","))


def _names(line: str, separator: str) -> list[str]:
    """Without the empty cells that a spreadsheet leaves at the end."""
    cells = next(csv.reader([line.lstrip("# \ufeff").rstrip()], delimiter=separator, skipinitialspace=True), [])
    names = [cell.strip() for cell in cells]
    return names[: max((count for count, name in enumerate(names, 1) if name), default=0)]


def blocks(start: str, file: IO[str], size: int) -> Iterator[str]:
    """Whole lines, which do not end inside a quoted cell. The first block is small, as its cells are read as text."""
    text = start
    while text or (text := file.read(size) + file.readline()):
        more = list[str]()
        quotes = text.count('"') if '"' in text else 0
        while quotes % 2 and len(more) < _MOST_LINES_A_CELL and (line := file.readline()):
            more.append(line)
            quotes += line.count('"')
        yield "".join([text, *more])
        text = ""


class _Parser:
    """Arrow parses the blocks that hold nothing but rows, and Python's csv module the others."""

    def __init__(self, names: list[str], separator: str, options: Options) -> None:
        self._names, self._separator, self._found = names, separator, options.findings
        #: The columns of dates, which Arrow would move into UTC.
        self._dates: set[str] = set()
        ids = all_mapped({"episode": options.columns.get("episode", USUAL["episode"])})
        self._id_first = len(lacking(ids, names[:1])) < len(ids)
        self.plan: Plan | None = None

    def columns(self, text: str) -> dict[str, pa.Array]:
        if self._separator != " " and not ('"' in text and f'{self._separator} "' in text):
            try:
                columns = self._parsed(text)
            except pa.ArrowInvalid:
                pass
            else:
                if self._holds_only_rows(columns[self._names[0]], columns[self._names[-1]]):
                    return columns
        cells = list(zip(*self._rows(text), strict=True)) or [()] * len(self._names)
        return {name: pa.array(each, pa.string()) for name, each in zip(self._names, cells, strict=True)}

    def _are_texts(self) -> set[str]:
        """The columns whose spelling matters: labels, and numbers whose marks are in doubt."""
        plan, found = self.plan, self._found
        if plan is None or found.semicolons or any(found.decimal_commas.values()):
            return set(self._names)
        features = {name: plan.feature_of(name, role) for role in ("obs", "next_obs") for name in plan.names(role)}
        labels = [name for name, key in features.items() if found.kinds.get(key) not in ("number", "flag")]
        actions = [name for name in plan.names("action") if name not in found.fractions]
        return {*labels, *actions, *plan.names("episode"), *plan.names(MASK)[:1], *found.not_numbers, *self._dates}

    def _parsed(self, text: str) -> dict[str, pa.Array]:
        texts, line = self._are_texts(), text.index("\n") if "\n" in text else len(text)
        spare = line - len(text[:line].rstrip(self._separator)) and text[:line].count(self._separator) + 1
        types = {str(place): pa.string() for place, name in enumerate(self._names) if name in texts}
        types.update({str(place): pa.null() for place in range(len(self._names), spare)})  # separators at a row's end
        content = text.encode()
        table = pa.csv.read_csv(
            pa.BufferReader(content),
            pa.csv.ReadOptions(
                column_names=list(map(str, range(max(len(self._names), spare)))),
                block_size=max(len(content) // min(pa.cpu_count(), 8) + 1, 1 << 18, 8 * line),
            ),
            pa.csv.ParseOptions(delimiter=self._separator, newlines_in_values='"' in text),
            pa.csv.ConvertOptions(column_types=types, null_values=[""]),
        )
        columns = {name: column.combine_chunks() for name, column in zip(self._names, table.columns, strict=False)}
        if dates := {name for name, column in columns.items() if pa.types.is_temporal(column.type)}:
            self._dates |= dates
            return self._parsed(text)
        return columns

    def _holds_only_rows(self, first: pa.Array, last: pa.Array) -> bool:
        """Say that there is no empty row, comment or second header."""
        name = self._names[0]
        if spelling.is_text(first.type):
            odd = r"^\s*(```|\x{feff}|#" + (r"\D)" if self._id_first else ")")
            cells = pc.unique(first)
            if pc.any(pc.or_(pc.match_substring_regex(cells, odd), pc.equal(spelling.trimmed(cells), name))).as_py():
                return False
        if spelling.is_text(last.type) and len(last) and last[-1].as_py().endswith("\x1a"):
            return False
        empty = spelling.is_empty(first)
        return not (empty.any() and spelling.is_empty(last.filter(empty)).any())

    def _rows(self, text: str) -> Iterator[list[str]]:
        """Leave out empty rows, comments, and the header again where files were joined."""
        names, separator, above = self._names, self._separator, ""
        lines = map(str.lstrip, io.StringIO(text)) if separator == " " else io.StringIO(text)
        try:
            for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
                if not "".join(row).strip(_NOTHING):
                    continue
                if len(row) > len(names) and not "".join(row[len(names) :]).strip(_NOTHING):
                    del row[len(names) :]
                if row[0].startswith(("#", "```")) and row[0].strip().lower() not in spelling.GAPS:
                    is_row = len(row) == len(names) and re.search(r"\d", "".join(row[1:]))
                    if not is_row or (not self._id_first and re.fullmatch(r"[-+\d.,e ]+", above)):  # numbers, taken out
                        continue
                if len(row) != len(names):
                    found = separator.join(row)[:60]
                    raise DataError(f"The row {found!r} has {len(row)} cells, and the header has {len(names)}.")
                if names[0] not in row[0] or [cell.strip(f"#{_NOTHING}") for cell in row] != names:
                    above, row[-1] = row[0], row[-1].rstrip("\x1a")
                    yield row
        except csv.Error as error:
            raise DataError(f"A row cannot be read ({error}). Is a quote open?") from None


READER = Reader("CSV table", matches, read, untyped=True)
