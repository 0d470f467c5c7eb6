"""The one writer of a run's folder."""

from __future__ import annotations

import fcntl
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ding_ext.atomic import atomically, remove_drafts
from ding_ext.config.plain import encode
from ding_ext.errors import RunError, warn
from ding_ext.protocols import Config
from ding_ext.run import checkpoint, layout
from ding_ext.run.checkpoint import OURS, Checkpoint, DamagedCheckpoint


class RunFolder:
    """Holds a lock on the folder until it is closed or its process ends."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path = path
        try:
            (path / layout.CHECKPOINTS).mkdir(parents=True, exist_ok=True)
            self._lock = (path / ".lock").open("a")
        except OSError as error:
            raise RunError(f"Cannot write the run to {path}: {error.strerror}.") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            layout.described(path) if resume and (path / layout.MARKER).exists() else layout.refuse_existing(path)
        except BaseException as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise RunError(f"Another job is writing to {path}.") from None
            raise
        remove_drafts(path)
        remove_drafts(path / layout.CHECKPOINTS)

    def close(self) -> None:
        self._lock.close()

    def describe(self, cfg: Config, data: Mapping[str, Any]) -> None:
        marker = json.dumps({"format": "ding_ext run", "version": layout.VERSION, **data}) + "\n"
        stored = encode(cfg)
        (stored.get("offline") or {}).pop("resume", None)  # it belongs to one start, not to the run
        config = yaml.safe_dump(stored, sort_keys=False, allow_unicode=True)
        for name, text in ((layout.MARKER, marker), (layout.CONFIG, config)):
            with atomically(self.path / name) as draft:
                draft.write_text(text, encoding="utf-8")

    def save(self, name: str, content: Checkpoint) -> Path:
        path = layout.checkpoint_path(self.path, name)
        checkpoint.write(path, content)
        return path

    def prune(self, keep: int) -> None:
        for name in self._periodic()[keep:]:
            layout.checkpoint_path(self.path, name).unlink()

    def reopen(self, train_iter: int) -> None:
        """For a finished run that trains on: its last weights are final no longer."""
        final = layout.checkpoint_path(self.path, "final")
        if final.exists():
            final.replace(layout.checkpoint_path(self.path, f"iteration_{train_iter}"))

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if there was never one. Damaged ones are set aside."""
        names = [*{"final"}.intersection(layout.checkpoint_names(self.path)), *self._periodic()]
        damaged: dict[Path, DamagedCheckpoint] = {}
        for path in (layout.checkpoint_path(self.path, name) for name in names):
            try:
                found = checkpoint.read(path)
            except DamagedCheckpoint as error:
                damaged[path] = error
                continue
            for bad, reason in damaged.items():
                warn(f"{reason} Going on from {path.name}.")
                bad.replace(bad.with_name(f"{bad.name}.damaged"))
            return found
        if damaged:
            raise RunError(f"No checkpoint to resume from is whole. {next(iter(damaged.values()))}")
        return None

    def best_value(self) -> float:
        try:
            return checkpoint.read(layout.checkpoint_path(self.path, "best"))[OURS]["eval_value"]
        except FileNotFoundError:
            return -math.inf
        except DamagedCheckpoint as error:
            warn(f"{error} The next evaluation will replace it.")
            return -math.inf

    def _periodic(self) -> list[str]:
        """Newest first."""
        names = [name for name in layout.checkpoint_names(self.path) if re.fullmatch(r"iteration_\d+", name)]
        return sorted(names, key=lambda name: -int(name.partition("_")[2]))
