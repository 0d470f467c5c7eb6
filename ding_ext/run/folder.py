"""The one writer of a run's folder."""

import json
import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ding_ext.atomic import atomically, lock_folder, remove_drafts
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
        self._final = layout.checkpoint_path(path, "final")
        try:
            layout.require_usable(path, resume)  # before the lock adds a file to a folder that is not ours
            self._lock = lock_folder(path)
            (path / layout.CHECKPOINTS).mkdir(exist_ok=True)
        except OSError as error:
            raise RunError(f"Cannot write the run to {path}: {error.strerror}.") from None
        remove_drafts(path)
        remove_drafts(path / layout.CHECKPOINTS)

    def close(self) -> None:
        self._lock.release()

    def describe(self, cfg: Config, data: Mapping[str, Any]) -> None:
        marker = json.dumps({"format": layout.FORMAT, "version": layout.VERSION, **data}) + "\n"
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
        periodic = layout.checkpoint_path(self.path, f"iteration_{train_iter}")
        if self._final.exists() and not periodic.exists():
            with atomically(periodic) as draft:
                shutil.copyfile(self._final, draft)

    def retire_final(self, train_iter: int) -> None:
        """Call it once a later checkpoint is on disk. The weights of that update are then final no longer."""
        if self._final.exists():
            self._final.replace(layout.checkpoint_path(self.path, f"iteration_{train_iter}"))

    def newest(self) -> tuple[Path, Checkpoint] | None:
        """The newest checkpoint that a run can go on from, or None if there was never one. Others are set aside."""
        names, periodic = layout.checkpoint_names(self.path), self._periodic()
        damaged: dict[Path, DamagedFile] = {}
        found: list[tuple[Path, Checkpoint]] = []
        for name in ["final", *periodic] if "final" in names else periodic:
            if found and found[-1][1][OURS]["train_iter"] >= int(name.partition("_")[2]):
                break  # a run that was killed as it trained on still has its earlier final weights
            path = layout.checkpoint_path(self.path, name)
            try:
                found.append((path, checkpoint.read_resumable(path)))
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
        """Return the score of the checkpoint `best`, and the name of its metric if that is recorded."""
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
