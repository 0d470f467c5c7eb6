"""Sends a run's metrics to Weights & Biases."""

import hashlib
import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ding_ext.atomic import LOCK
from ding_ext.errors import RunError, describe


class Tracker:
    """A run that is resumed goes on in the same W&B run. WANDB_MODE and W&B's other variables apply."""

    def __init__(self, project: str, folder: Path, config: Mapping[str, Any]) -> None:
        import wandb

        # A script that has started a run of its own keeps it, and gets our metrics in it.
        self._is_ours = wandb.run is None
        try:
            self._run = wandb.run or wandb.init(
                project=project,
                config=dict(config),
                settings=wandb.Settings(console="off", quiet=True),
                id=_run_id(folder.absolute()),
                resume="allow",
                name=folder.absolute().name,
                dir=str(folder.absolute()),
            )
        except (wandb.Error, ValueError) as error:
            # This version's login takes only keys of 40 characters, though the variable takes today's longer ones.
            cause = "It has no API key that it can store." if re.search("(?i)api.key", str(error)) else describe(error)
            advice = "Set WANDB_API_KEY, or WANDB_MODE=offline."
            raise RunError(f"Weights & Biases cannot start. {cause} {advice}") from None
        # W&B's own step may only rise, and another process's evaluation belongs to an earlier update.
        for section in ("train", "eval", "online"):
            self._run.define_metric(f"{section}/*", step_metric="train_iter")

    def log(self, record: Mapping[str, Any]) -> None:
        self._run.log({name: value for name, value in record.items() if value is not None})

    def close(self) -> None:
        if self._is_ours:
            self._run.finish()


def _run_id(folder: Path) -> str:
    """The same for as long as the folder lasts, as its lock file is made once and never written."""
    made = (folder / LOCK).stat().st_mtime_ns
    return hashlib.sha256(f"{socket.gethostname()}{folder}{made}".encode()).hexdigest()[:16]
