"""Writes a workbook's sheets as 0.csv, 1.csv and so on: python sheets.py WORKBOOK FOLDER MOST_BYTES [SHEET]

calamine lays a sheet out as a full grid, and ends its process if that does not fit in memory. So this is a process of
its own, with a limit. It prints the names of all sheets as JSON.
"""

import csv
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any


def _limit_process(most_bytes: int) -> None:
    try:
        import resource
    except ImportError:  # only POSIX systems have these limits
        return
    limits = {resource.RLIMIT_DATA: most_bytes, resource.RLIMIT_FSIZE: most_bytes, resource.RLIMIT_CORE: 0}
    for kind, most in limits.items():
        with suppress(ValueError):  # the system has a lower one already
            resource.setrlimit(kind, (most, most))


def write_sheets(workbook: str, folder: str, most_bytes: str, wanted: str | None = None) -> None:
    from python_calamine import CalamineWorkbook, SheetTypeEnum

    _limit_process(int(most_bytes))
    book = CalamineWorkbook.from_path(workbook)
    names = [each.name for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    for number, name in enumerate(names):
        if wanted in (None, name):
            sheet = book.get_sheet_by_name(name)
            with Path(folder, f"{number}.csv").open("w", encoding="utf-8-sig", newline="") as out:
                rows = _unmerged(sheet) if sheet.start else []
                csv.writer(out).writerows(map(_cell, row) for row in rows if row.count("") < len(row))
    print(json.dumps(names))


def _unmerged(sheet: Any) -> Iterator[list[Any]]:
    """A cell that is merged with those below it, as an episode's id may be, stands in each of them."""
    from python_calamine import CalamineError

    tops: dict[int, list[tuple[int, int]]] = {}
    with suppress(CalamineError):  # it does not read those of an ODS file
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
            tops.setdefault(top, []).append((left - sheet.start[1], bottom))
    held: dict[int, tuple[Any, int]] = {}
    for number, row in enumerate(sheet.iter_rows()):
        held.update(
            {column: (row[column], bottom) for column, bottom in tops.get(number, ()) if 0 <= column < len(row)}
        )
        for column, (value, bottom) in held.items():
            row[column] = value if number <= bottom else row[column]
        yield row


def _cell(value: object) -> object:
    """A workbook stores every number as a float, also an id or a choice."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


if __name__ == "__main__":
    write_sheets(*sys.argv[1:])
