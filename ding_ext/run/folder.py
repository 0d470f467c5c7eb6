"""The one writer of a run's folder."""

from __future__ import annotations

import fcntl
import json
import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ding_ext.atomic import atomically, remove_drafts
from ding_ext.config.plain import encode
from ding_ext.errors import RunError, warn
from ding_ext.protocols import Config
from ding_ext.run import checkpoint, layout
from ding_ext.run.checkpoint import OURS, Checkpoint
from ding_ext.run.layout import DamagedFile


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

    def keep_final(self, train_iter: int) -> None:
        """Copy the final weights, which are that update's, before new ones take their name."""
        final, periodic = (layout.checkpoint_path(self.path, name) for name in ("final", f"iteration_{train_iter}"))
        if final.exists() and not periodic.exists():
            with atomically(periodic) as draft:
                shutil.copyfile(final, draft)

    def retire_final(self, train_iter: int) -> None:
        """Call it once a later checkpoint is on disk. The weights of that update are then final no longer."""
        final, periodic = (layout.checkpoint_path(self.path, name) for name in ("final", f"iteration_{train_iter}"))
        if final.exists():
            final.replace(periodic)

    def newest(self) -> tuple[Path, Checkpoint] | None:
        """The newest checkpoint that a run can go on from, or None if there was never one. Others are set aside."""
        names, periodic = layout.checkpoint_names(self.path), self._periodic()
        damaged: dict[Path, DamagedFile] = {}
        found: list[tuple[Path, Checkpoint]] = []
        for name in ["final", *periodic] if "final" in names else periodic:
            if found and found[-1][1][OURS]["train_iter"] >= int(name.partition("_")[2]):
                break  # a run that was killed as it trained on still has its earlier final weights
            try:
                found.append((path := layout.checkpoint_path(self.path, name), _resumable(path)))
            except DamagedFile as error:
                damaged[path] = error
        if damaged and not found:
            raise RunError(f"No checkpoint to resume from is whole. {next(iter(damaged.values()))}")
        for bad, reason in damaged.items():
            warn(f"{reason} Going on from {found[-1][0].name}.")
            bad.replace(bad.with_name(f"{bad.name}.damaged"))
        if len(found) > 1:
            self.retire_final(found[0][1][OURS]["train_iter"])
        return found[-1] if found else None

    def best_so_far(self) -> tuple[float, str | None]:
        """Its value, and the metric that is, if the checkpoint says."""
        path = layout.checkpoint_path(self.path, "best")
        try:
            with checkpoint.in_use(path):
                found = checkpoint.read(path)[OURS]
                return found["eval_value"], found.get("eval_metric")
        except FileNotFoundError:
            return -math.inf, None
        except DamagedFile as error:
            warn(f"{error} The next evaluation will replace it.")
            return -math.inf, None

    def _periodic(self) -> list[str]:
        """Newest first."""
        names = [name for name in layout.checkpoint_names(self.path) if re.fullmatch(r"iteration_\d+", name)]
        return sorted(names, key=lambda name: -int(name.partition("_")[2]))


def _resumable(path: Path) -> Checkpoint:
    found = checkpoint.read(path)
    if "progress" not in found[OURS]:
        raise DamagedFile(f"{path} holds weights alone, as `best` does, and not how far the run had come.")
    learner = {"random": dict, "middleware": {"*": dict}}
    layout.require_shape(
        found[OURS]["progress"], {"total_step": int, "counters": dict, "fingerprint": dict, "learners": [learner]}, path
    )
    if not found[OURS]["progress"]["learners"]:
        raise DamagedFile(f"{path} is damaged: it has no learner's state.")
    return found
