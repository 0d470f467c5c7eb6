"""Workbooks, written by openpyxl, xlwt and odfpy."""

import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
import xlwt
from servers import assert_is, shop

from ding_ext import load_dataset
from ding_ext.errors import DataError, SettingError

SHOP = shop()
NOTES = pd.DataFrame({"column": ["obs", "action", "reward"], "meaning": "a number", "unit": "none"})


def write(kind="xlsx", **sheets):
    """Each table has a title above it, and an empty column to its left. The file's name does not tell its kind."""
    if kind == "xls":
        book = xlwt.Workbook()
        for name, table in sheets.items():
            sheet = book.add_sheet(name)
            for row, cells in enumerate([["A title"], [], list(table), *table.astype(object).to_numpy()]):
                for column, cell in enumerate(cells, 1):
                    sheet.write(row, column, cell)
        book.save("book.xls")
    else:
        with pd.ExcelWriter(f"book.{kind}") as book:
            for name, table in sheets.items():
                rows = [["A title"], [], list(table), *table.astype(object).to_numpy().tolist()]
                pd.DataFrame(rows).to_excel(book, sheet_name=name, index=False, header=False, startcol=1)
    return Path(f"book.{kind}").rename("book")


@pytest.mark.parametrize("kind", ["xlsx", "xls", "ods"])
def test_the_one_sheet_with_a_log_is_read(kind):
    with pytest.warns(match="Sheet Log is read.*Notes"):
        found = load_dataset(write(kind, Notes=NOTES, Empty=pd.DataFrame(), Log=SHOP))
    assert_is(found, SHOP)
    assert not found[:]["action"].is_floating_point()


def test_dates_order_the_rows():
    dated = SHOP.assign(step=pd.Timestamp("2024-01-31") + pd.to_timedelta(12 * SHOP["step"], "h"))
    backwards = dated.sort_values(["episode", "step"], ascending=[True, False])
    assert_is(load_dataset(write(Log=backwards), columns={"step": "step"}), SHOP)


def test_a_sheet_is_picked_by_name():
    bad = SHOP.astype({"reward": object})
    bad.loc[7, "reward"] = "lost"
    path = write(May=bad, June=shop(seed=1))
    with pytest.raises(DataError, match=r"Several sheets hold a log: May, June.*--subset"):
        load_dataset(path)
    assert_is(load_dataset(path, subset="June"), shop(seed=1))
    with pytest.raises(SettingError, match="Did you mean June"):
        load_dataset(path, subset="june")
    with pytest.raises(DataError, match=r"No sheet has .* Notes, More"):
        load_dataset(write(Notes=NOTES, More=NOTES))


@pytest.mark.parametrize("cell", ["XFD1048576", "CA1000000"])
def test_a_stray_cell_far_away_is_refused(cell):
    book = openpyxl.load_workbook(write(Log=SHOP, Other=SHOP).rename("book.xlsx"))
    book["Other"][cell] = 1
    book.save("book.xlsx")
    with pytest.raises(DataError, match=r"stray cell.*DING_EXT_MAX_BYTES"):
        load_dataset("book.xlsx")
    assert_is(load_dataset("book.xlsx", subset="Log"), SHOP)


def test_a_workbook_that_unpacks_too_far_is_refused(monkeypatch):
    monkeypatch.setenv("DING_EXT_MAX_BYTES", "1000")
    with zipfile.ZipFile(write(Log=SHOP), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", b" " * 20_000_000)
    with pytest.raises(DataError, match="unpacks to more than"):
        load_dataset("book")


@pytest.mark.parametrize("kind", ["xlsx", "xls", "ods"])
def test_a_workbook_that_is_cut_off(kind):
    path = write(kind, Log=SHOP)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(DataError, match="damaged"):
        load_dataset(path)
