"""Writes a workbook's sheets as 0.csv, 1.csv and so on: python sheets.py WORKBOOK FOLDER MOST_BYTES [SHEET]

calamine lays a sheet out as a full grid, and ends its process if that does not fit in memory. So this is a process of
its own, with a limit. It prints the names of all sheets as JSON.
"""

import csv
import json
import resource
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path


def write_sheets(workbook: str, folder: str, most_bytes: str, wanted: str | None = None) -> None:
    from python_calamine import CalamineWorkbook, SheetTypeEnum

    limits = {resource.RLIMIT_DATA: int(most_bytes), resource.RLIMIT_FSIZE: int(most_bytes), resource.RLIMIT_CORE: 0}
    for kind, most in limits.items():
        with suppress(ValueError):  # the system has a lower one already
            resource.setrlimit(kind, (most, most))
    book = CalamineWorkbook.from_path(workbook)
    names = [each.name for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    for number, name in enumerate(names):
        if wanted in (None, name):
            sheet = book.get_sheet_by_name(name)
            with Path(folder, f"{number}.csv").open("w", encoding="utf-8-sig", newline="") as out:
                rows = sheet.iter_rows() if sheet.start else []
                csv.writer(out).writerows(map(_cell, row) for row in rows if row.count("") < len(row))
    print(json.dumps(names))


def _cell(value: object) -> object:
    """A workbook stores every number as a float, also an id or a choice."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


if __name__ == "__main__":
    write_sheets(*sys.argv[1:])
