"""The folder that `ding-ext serve` logs to: one SQLite database, whose rows never change once they are written.

See docs/reference/stored.md. Every row has a later time than all before it, so a time names a state of the log.
This module imports nothing slow.
"""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from ding_ext.data.formats.paths import Paths, located
from ding_ext.errors import DataError

NAME, VERSION, DATABASE = "served log", 1, "served.sqlite"
APPLICATION_ID = int.from_bytes(b"dext", "big")
#: The names of an outcome's values that are no column of the user's.
REWARD, TERMINATED, TRUNCATED, NEXT_OBS = "reward", "terminated", "truncated", "next_obs"
#: The further column that says which policy made each decision.
POLICY_ID = "policy_id"
#: How far below a path served logs are looked for. Another dataset may have very many folders.
_DEEPEST = 2
TABLES = f"""
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE servers (number INTEGER PRIMARY KEY, time REAL NOT NULL, settings TEXT NOT NULL);
CREATE TABLE decisions (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL, time REAL NOT NULL, policy TEXT NOT NULL, episode TEXT,
    features TEXT NOT NULL, allowed TEXT, action TEXT NOT NULL, propensity REAL, familiar INTEGER NOT NULL,
    evidence REAL NOT NULL
);
CREATE INDEX episodes ON decisions (episode) WHERE episode IS NOT NULL;
CREATE TABLE outcomes (
    number INTEGER PRIMARY KEY, time REAL NOT NULL, decision INTEGER NOT NULL, name TEXT NOT NULL, value NOT NULL,
    UNIQUE (decision, name)
);
CREATE TABLE answers (key TEXT PRIMARY KEY, request_sha256 BLOB NOT NULL, answer BLOB NOT NULL);
COMMIT;
"""


def is_served(path: Path) -> bool:
    return (path / DATABASE).is_file()


@contextmanager
def opened(folder: Path) -> Iterator[sqlite3.Connection]:
    """For reading, while a server may be writing."""
    uri = f"{(folder / DATABASE).absolute().as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as probe:
            probe.execute("PRAGMA user_version")
    except sqlite3.OperationalError:  # it cannot make its index of the write-ahead log, as in a read-only folder
        uri += "" if (folder / f"{DATABASE}-wal").exists() else "&immutable=1"
    with closing(sqlite3.connect(uri, uri=True)) as connection:
        require_ours(connection)
        yield connection


def require_ours(connection: sqlite3.Connection) -> None:
    marks = (connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version"))
    application, version = marks
    if application != APPLICATION_ID:
        raise DataError(f"Its {DATABASE} was not written by ding-ext serve.")
    if version > VERSION:
        raise DataError(f"It has served log format {version}, and this ding_ext reads up to {VERSION}. Upgrade it.")
    kinds = connection.execute("SELECT type FROM sqlite_master WHERE type NOT IN ('table', 'index')").fetchone()
    if kinds:  # a view could run for ever
        raise DataError(f"Its {DATABASE} has a {kinds[0]} that ding-ext serve did not make. Keep that in another file.")


def last_time(connection: sqlite3.Connection) -> float:
    tables = ("servers", "decisions", "outcomes")
    lasts = " UNION ALL ".join(f"SELECT (SELECT time FROM {each} ORDER BY number DESC LIMIT 1) time" for each in tables)
    return float(connection.execute(f"SELECT max(time) FROM ({lasts})").fetchone()[0] or 0)


def servers(folder: Path) -> list[dict[str, Any]]:
    """The time and the settings of each start of a server, oldest first."""
    with opened(folder) as connection:
        rows = connection.execute("SELECT time, settings FROM servers ORDER BY number").fetchall()
    return [{**json.loads(settings), "time": time} for time, settings in rows]


def episode_name(cells: Sequence[Any]) -> str | None:
    """From the cells of its columns, so that 7, 7.0 and "7" are one episode. None if a cell is empty."""
    if any(cell is None or cell == "" or cell != cell for cell in cells):
        return None
    return "\x1f".join(str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell) for cell in cells)


def present_time(paths: Paths) -> float | None:
    """The `until` that keeps the served logs among these paths as they are now. None if there are none."""
    times = []
    with suppress(OSError, DataError, sqlite3.Error):  # loading them says what is wrong
        for place in located(paths):
            depths = range(_DEEPEST + 1) if isinstance(place, Path) and place.is_dir() else ()
            for database in (each for depth in depths for each in Path(str(place)).glob("*/" * depth + DATABASE)):
                with opened(database.parent) as connection:
                    times.append(last_time(connection))
    return max(times, default=None)
