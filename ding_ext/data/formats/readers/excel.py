"""A table on a workbook's sheet: xlsx, xlsb, xls or ods. The sheet is read as CSV would be."""

import importlib.util
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from csv import reader as rows_of
from itertools import islice
from pathlib import Path

from ding_ext import limits
from ding_ext.data.episodes.pieces import Piece
from ding_ext.data.formats import sheets
from ding_ext.data.formats.readers import csv
from ding_ext.data.formats.readers.base import LogFile, Options, Reader
from ding_ext.data.formats.readers.names import plan_for
from ding_ext.data.formats.sniff import OLD_OFFICE
from ding_ext.errors import DataError, OfflineError, SettingError, suggestion

_MAIN_PARTS = {"xl/workbook.xml": "xlsx", "xl/workbook.bin": "xlsb", "content.xml": "ods"}
_MOST_ROWS_ABOVE = 100
#: What Python itself may take, beside the sheet.
_OWN_BYTES = 64 << 20


def matches(source: LogFile) -> bool:
    return source.head.startswith(OLD_OFFICE) or not _MAIN_PARTS.keys().isdisjoint(source.zip_names)


def read(source: LogFile, options: Options) -> Iterator[Piece]:
    with sheet_of(source, options) as sheet:
        yield from csv.read(sheet, options)


@contextmanager
def sheet_of(source: LogFile, options: Options) -> Iterator[LogFile]:
    """Give the sheet to read, as a CSV file."""
    if importlib.util.find_spec("python_calamine") is None:
        raise SettingError("Reading a workbook needs another package: pip install 'ding-ext[excel]'")
    with tempfile.TemporaryDirectory(prefix="ding_ext-") as folder:
        names = _write_sheets(source, folder, options.subset)
        files = {name: LogFile(Path(folder, f"{number}.csv"), source.name) for number, name in enumerate(names)}
        name = _only_table(files, options) if options.subset is None else options.subset
        if name not in files:
            raise SettingError(f"It has no sheet {name}. Its sheets are: {', '.join(names)}.{suggestion(name, names)}")
        if not csv.matches(files[name]):
            raise DataError(f"Sheet {name} holds no table.")
        yield files[name]


def _write_sheets(source: LogFile, folder: str, wanted: str | None) -> list[str]:
    allowed = limits.ARCHIVE_EXPANSION * source.stored_size
    if source.zip_names:
        with zipfile.ZipFile(source.path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        limits.BYTES.check(unpacked, "It unpacks to more than {} bytes.", allowed)
    most = max(limits.BYTES.value, allowed) + _OWN_BYTES
    kind = next((kind for part, kind in _MAIN_PARTS.items() if part in source.zip_names), "xls")
    link = Path(folder, f"book.{kind}")  # calamine goes by the name
    link.symlink_to(source.path.absolute())
    command = [sys.executable, sheets.__file__, str(link), folder, str(most), *filter(None, [wanted])]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if re.search(r"memory allocation|MemoryError|File too large|Cell limit", done.stderr):
        what = "A sheet spreads over more than {} bytes. Clear any stray cell far from its table."
        limits.BYTES.check(most, what, allowed)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2].removeprefix("python_calamine.")[:300]
        raise DataError(f"It is no workbook, or one that is damaged or has a password ({cause}).")
    return json.loads(done.stdout)


def _only_table(files: dict[str, LogFile], options: Options) -> str:
    filled = [name for name, file in files.items() if csv.matches(file)]
    tables = filled if len(filled) == 1 else [name for name in filled if _has_header(files[name], options)]
    if len(tables) > 1:
        raise DataError(f"Several sheets hold a log: {', '.join(tables)}. Pick one: subset= (--subset NAME).")
    if not tables:
        raise DataError(
            f"No sheet has the columns of a log. Its sheets are: {', '.join(files)}. "
            "Pick one with subset= (--subset NAME), and say which column is which with columns= (--column)."
        )
    if others := [name for name in filled if name not in tables]:
        options.notes.append(f"Sheet {tables[0]} is read. These lack the columns of a log: {', '.join(others)}.")
    return tables[0]


def _has_header(sheet: LogFile, options: Options) -> bool:
    """Only names are judged, so that a sheet with a bad cell is not passed over."""
    with sheet.path.open(encoding="utf-8-sig", newline="") as file:
        for row in islice(rows_of(file), _MOST_ROWS_ABOVE):
            trial = Options(options.columns, bandit=options.bandit, literal=options.literal)
            try:
                plan_for([cell.strip() for cell in row], trial)
            except OfflineError:
                continue
            return True
    return False


READER = Reader("workbook", matches, read, has_subsets=True, untyped=True)
