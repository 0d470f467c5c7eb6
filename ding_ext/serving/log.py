"""Writes a served log. What a transaction has committed survives a kill, and after `sync` a loss of power too."""

import itertools
import json
import math
import os
import re
import secrets
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ding_ext.atomic import LOCK, lock_folder
from ding_ext.data.formats import served
from ding_ext.errors import DataError, RunError, SettingError, StorageError

_ID = re.compile(r"[0-9a-f]{12}-([0-9]{1,18})")
_OF_THE_PROBLEM = {"action": "action", "numbers": "kind of action", "cost": "objective", "bandit": "kind of episode"}
_EARLIER = f"""
SELECT features, action, evidence, EXISTS (
    SELECT 1 FROM outcomes WHERE decision = decisions.number AND name IN ('{served.TERMINATED}', '{served.TRUNCATED}')
) FROM decisions WHERE episode = ? ORDER BY number DESC LIMIT ?
"""


class Decision(NamedTuple):
    """The columns of the table `decisions` after its number, id and time. Three of them hold JSON."""

    policy: str
    episode: str | None
    features: str
    allowed: str | None
    action: str
    propensity: float | None
    familiar: bool
    evidence: float


class Step(NamedTuple):
    """An earlier decision, with JSON in the first two."""

    features: str
    action: str
    evidence: float


def require_log_folder(folder: Path) -> None:
    if folder.exists() and not served.is_served(folder) and any(each.name != LOCK for each in folder.iterdir()):
        raise SettingError(f"{folder} exists, and holds no served log. Name another folder.")


class LogWriter:
    """The folder's one writer. All but `sync` is for one thread."""

    def __init__(self, folder: Path) -> None:
        require_log_folder(folder)
        self.folder = folder
        #: Why the last write failed, if it did.
        self.fault: str | None = None
        #: It begins every id, so that no id of another log, or of a decision that a loss of power took, fits here.
        self._prefix = secrets.token_hex(6)
        with ExitStack() as stack:
            stack.callback(lock_folder(folder, "server").release)
            try:
                self._db = sqlite3.connect(folder / served.DATABASE, isolation_level=None)
                stack.callback(self._db.close)
                if not self._db.execute("SELECT 1 FROM sqlite_master").fetchone():
                    self._db.executescript(served.TABLES)
                served.require_ours(self._db)
                self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
                self._time = served.last_time(self._db)
                self._number = self._db.execute("SELECT max(number) FROM decisions").fetchone()[0] or 0
            except (sqlite3.Error, DataError) as error:
                raise RunError(f"The log in {folder} cannot be opened: {str(error).rstrip('.')}.") from None
            self.close = stack.pop_all().close

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All that the block adds is stored, or none of it."""
        changes = self._db.total_changes
        try:
            self._db.execute("BEGIN IMMEDIATE")
            yield
            self._db.execute("COMMIT")
        except sqlite3.Error as error:
            self.fault = f"The log cannot be written ({error})."
            raise StorageError(f"{self.fault} Nothing of this request is stored.") from None
        finally:
            if self._db.in_transaction:
                with suppress(sqlite3.Error):
                    self._db.execute("ROLLBACK")
        if self._db.total_changes > changes:
            self.fault = None

    def probe(self) -> None:
        """After a failure, find out whether there is room again. A server that gets no requests would never know."""
        with suppress(StorageError), self.transaction():
            self._db.execute("INSERT INTO answers VALUES ('', '', zeroblob(1 << 16))")
            self._db.execute("DELETE FROM answers WHERE key = ''")

    def sync(self) -> None:
        """SQLite locks no byte of its write-ahead log, so closing this descriptor drops none of its locks."""
        with suppress(OSError), (self.folder / f"{served.DATABASE}-wal").open("rb") as file:
            os.fsync(file.fileno())

    def add_server(self, settings: Mapping[str, Any]) -> None:
        """Policies may follow one another in a log, if they are for one problem."""
        for earlier in served.servers(self.folder)[-1:]:
            then, now = ({**each, "cost": each["schema"]["cost"]} for each in (earlier, settings))
            for key, what in _OF_THE_PROBLEM.items():
                if then[key] != now[key]:
                    raise SettingError(f"{self.folder} logs a policy with another {what}. Name another folder.")
        with self.transaction():
            self._db.execute("INSERT INTO servers VALUES (NULL, ?, ?)", (self._now(), json.dumps(settings)))

    def add_decisions(self, decisions: Sequence[Decision]) -> list[str]:
        """Return their ids."""
        numbered = enumerate(decisions, self._number + 1)
        rows = [(number, f"{self._prefix}-{number}", self._now(), *each) for number, each in numbered]
        self._number += len(rows)
        self._db.executemany("INSERT INTO decisions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        return [row[1] for row in rows]

    def earlier(self, episode: str, most: int) -> list[Step]:
        """The last steps of an episode, oldest first. A name that is used again after an end begins a new one."""
        rows = self._db.execute(_EARLIER, (episode, most)).fetchall()
        return [Step(*row[:3]) for row in itertools.takewhile(lambda row: not row[3], rows)][::-1]

    def add_outcome(self, decision_id: str, values: Mapping[str, float | str]) -> bool:
        """Return whether any of its values is new. The first that was given under a name stays."""
        number, known = self._outcome(decision_id)
        for name, value in values.items():
            if known.get(name, value) != value:
                raise DataError(f"That decision has another {name} already, which stays.")
        new = [(self._now(), number, name, value) for name, value in values.items() if name not in known]
        self._db.executemany("INSERT INTO outcomes VALUES (NULL, ?, ?, ?, ?)", new)
        return bool(new)

    def has_reward(self, decision_id: str) -> bool:
        return served.REWARD in self._outcome(decision_id)[1]

    def _outcome(self, decision_id: str) -> tuple[int, dict[str, Any]]:
        """The decision's number, and the values that it has so far."""
        number = int(match[1]) if (match := _ID.fullmatch(decision_id)) else 0
        if not self._db.execute(
            "SELECT 1 FROM decisions WHERE number = ? AND id = ?", (number, decision_id)
        ).fetchone():
            raise DataError("This log has no decision with that id.")
        return number, dict(self._db.execute("SELECT name, value FROM outcomes WHERE decision = ?", (number,)))

    def answer_to(self, key: str) -> tuple[bytes, bytes] | None:
        """The digest of the request that had this idempotency key, and its answer."""
        return self._db.execute("SELECT request_sha256, answer FROM answers WHERE key = ?", (key,)).fetchone()

    def add_answer(self, key: str, digest: bytes, answer: bytes) -> None:
        self._db.execute("INSERT INTO answers VALUES (?, ?, ?)", (key, digest, answer))

    def _now(self) -> float:
        """Later than any time before it, even if the clock is set back."""
        self._time = max(time.time(), math.nextafter(self._time, math.inf))
        return self._time
