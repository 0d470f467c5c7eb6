"""A run's online steps on disk, and those of them that the learner has yet to take."""

import json
import time
import uuid
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from ding_ext.atomic import atomically, lock_folder
from ding_ext.data.episodes.columns import blocks
from ding_ext.data.formats import journal
from ding_ext.data.formats.folder import MANIFEST
from ding_ext.errors import RunError, warn
from ding_ext.run.layout import DamagedFile, read_versioned, validated
from ding_ext.spec.spec import Spec

_SECONDS_BETWEEN_SYNCS = 1.0


class _Manifest(BaseModel):
    id: uuid.UUID


class Store:
    """It is the folder's one writer until it is closed."""

    def __init__(self, folder: Path, spec: Spec, goes_on: bool) -> None:
        self.folder = folder
        self._synced = time.monotonic()
        self._file = journal.Appender(folder / journal.STEPS)
        self._lock = lock_folder(folder)
        #: The steps in the file, and one more than their highest episode.
        self.count = self.episodes = 0
        self._waiting: deque[np.ndarray] = deque()
        try:
            self._open(spec, goes_on)
        except BaseException:
            self.close()
            raise

    def _open(self, spec: Spec, goes_on: bool) -> None:
        path, used = self.folder / MANIFEST, any(self.folder.glob("*.bin"))
        if used and not goes_on:
            raise RunError(
                f"{self.folder} holds a run's steps. Go on with it by offline.resume, or name another folder."
            )
        if not used and path.exists() and journal.NAME.encode() not in path.read_bytes():
            raise RunError(f"The run's steps would replace {path}. Move that folder, or name another for the run.")
        if not used and not (goes_on and path.exists()):
            manifest = {"format": journal.NAME, "version": journal.VERSION, "id": uuid.uuid4().hex}
            with atomically(path) as draft:
                draft.write_text(json.dumps({**manifest, "schema": json.loads(spec.to_json())}, indent=1) + "\n")
        if not path.is_file():
            raise DamagedFile(f"{path} is missing or damaged.")
        #: It tells this run's unsent steps from another's, on a collector's host.
        self.id = validated(_Manifest, read_versioned(path, "steps", journal.VERSION), path).id.hex
        notes: list[str] = []
        if (records := journal.records_in(self.folder / journal.STEPS, notes)) is not None:
            self._note(records)
        for note in notes:
            warn(note)
        for records in unsent_in(self.folder, self.id):
            self.recover(records)
        self._failed = journal.failed_episodes(self.folder)
        self.episodes = max(self.episodes, max(self._failed, default=-1) + 1)

    def add(self, records: np.ndarray) -> None:
        self._file.append(records)
        self._note(records)
        ended = records["terminated"][-1] or records["truncated"][-1]
        if ended or time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:
            self.sync()

    def recover(self, records: np.ndarray) -> None:
        """Add those that it lacks."""
        if len(lacking := journal.not_among(records, self._stored())):
            self.add(lacking)
            self.sync()

    def remove_unsent(self) -> None:
        for path in self.folder.glob(journal.UNSENT.format(self.id, "*")):
            path.unlink(missing_ok=True)

    def take(self, most: int) -> np.ndarray | None:
        """The next in the order of the file, or None if all have been taken."""
        if not self._waiting:
            return None
        first = self._waiting.popleft()
        count = min(most, next(blocks(len(first), first.itemsize)).stop)
        if count < len(first):
            self._waiting.appendleft(first[count:])
        return np.array(first[:count])

    def unfinished(self) -> np.ndarray | None:
        """The last episode, if it has not ended or failed, and none of its steps is missing."""
        if (records := self._stored()) is None or records["terminated"][-1] or records["truncated"][-1]:
            return None
        own = np.array(records[-1 - int(records["timestep"][-1]) :])
        whole = (own["episode"] == own["episode"][-1]).all() and not own["timestep"][0]
        return own if whole and own["episode"][0] not in self._failed else None

    def sync(self) -> None:
        self._file.sync()
        self._synced = time.monotonic()

    def close(self) -> None:
        self.sync()
        self._file.close()
        self._lock.release()

    def _stored(self) -> np.ndarray | None:
        return journal.records_in(self.folder / journal.STEPS, [])

    def _note(self, records: np.ndarray) -> None:
        self._waiting.append(records)
        self.count, self.episodes = self.count + len(records), max(self.episodes, int(records["episode"].max()) + 1)


def unsent_in(folder: Path, run: str) -> Iterator[np.ndarray]:
    for path in sorted(folder.glob(journal.UNSENT.format(run, "*"))):
        if (records := journal.records_in(path, [])) is not None:
            yield np.array(records)
