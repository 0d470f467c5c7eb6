"""SQLite files."""

import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from commands import succeed
from servers import assert_is, shop

from ding_ext import load_dataset
from ding_ext.data.formats.readers import sql
from ding_ext.errors import DataError, SettingError, StorageError

SHOP = shop()
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n) "


def write(path="log?.bin", **tables):
    with closing(sqlite3.connect(path)) as connection:
        for name, table in tables.items():
            table.to_sql(name, connection, index=False)
    return Path(path)


def test_the_only_table_is_read_in_blocks(monkeypatch):
    monkeypatch.setattr(sql, "_CELLS_A_BLOCK", 42)
    path = write(**{'my "log"': SHOP})
    Path("packed").write_bytes(gzip.compress(path.read_bytes()))
    for given in (path, "packed"):
        assert_is(load_dataset(given), SHOP)


def test_a_query_picks_a_table_or_rows():
    path = write("shop.db", steps=SHOP, other=shop(seed=1))
    with pytest.raises(DataError, match=r"--query.*other, steps"):
        load_dataset(path)
    for given in ("sqlite:///shop.db", f"sqlite:///{path.absolute()}"):
        assert_is(load_dataset(given, query="Steps"), SHOP)
    query = "/* two */ select * from steps where episode % 100 < 2 and ':a;' like ':a%';"
    assert_is(load_dataset(path, query=query), SHOP[:10])
    succeed("train", "--data=sqlite:///shop.db", "--query=steps", "--policy=bc", "--steps=2")
    succeed("evaluate", "runs/bc-shop-seed0", "--set=offline.estimators=[is]")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("DELETE FROM steps", "no SELECT statement"),
        ("VACUUM INTO 'copy.db'", "no SELECT statement"),
        ("ATTACH 'new.db' AS new", "no SELECT statement"),
        ("SELECT * FROM steps; DROP TABLE steps", "one statement"),
        ("WITH one AS (SELECT 1) DELETE FROM steps", "readonly"),
        ("SELECT *, reward FROM steps", "two columns named reward"),
        ("SELECT absent FROM steps", "no such column"),
    ],
)
def test_a_wrong_query_changes_nothing(query, message):
    path = write(steps=SHOP)
    before = path.read_bytes()
    with pytest.raises(DataError, match=message):
        load_dataset(path, query=query)
    assert list(Path().iterdir()) == [path] and path.read_bytes() == before


def test_a_database_that_is_being_written():
    Path("logs").mkdir()
    with closing(sqlite3.connect("logs/shop.db")) as writer:
        writer.execute("PRAGMA journal_mode=wal")
        SHOP.to_sql("steps", writer, index=False)
        writer.execute("DELETE FROM steps")  # not committed
        for given in ("logs", "logs/*"):
            assert_is(load_dataset(given), SHOP)


@pytest.mark.parametrize("lost", [1, 100, 4096])
def test_a_file_that_is_cut_off(lost):
    path = write(steps=shop(episodes=200))
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(DataError, match="cut off or damaged"):
        load_dataset(path)


def test_rows_without_end_meet_a_limit(monkeypatch):
    monkeypatch.setenv("DING_EXT_MAX_BYTES", "1")
    with pytest.raises(DataError, match="DING_EXT_MAX_BYTES"):
        load_dataset(write(steps=SHOP), query=f"{ENDLESS} SELECT steps.* FROM n CROSS JOIN steps")


def test_a_query_that_gives_nothing_meets_a_deadline(monkeypatch):
    monkeypatch.setenv("DING_EXT_MAX_WAIT", "1")
    with pytest.raises(StorageError, match="DING_EXT_MAX_WAIT"):
        load_dataset(write(steps=SHOP), query=f"{ENDLESS} SELECT i FROM n WHERE i < 0")


def test_other_logs_take_no_query():
    SHOP.to_csv("log.csv", index=False)
    for log in ("log.csv", SHOP):
        with pytest.raises(SettingError, match="A query is for a database"):
            load_dataset(log, query="steps")
