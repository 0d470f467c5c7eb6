"""Sends a run's metrics to Weights & Biases."""

from __future__ import annotations

import hashlib
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ding_ext.errors import RunError, describe


class Tracker:
    """A run that is resumed goes on in the same W&B run. WANDB_MODE and W&B's other variables apply."""

    def __init__(self, project: str, folder: Path, config: Mapping[str, Any]) -> None:
        import wandb

        # A script that has started a run of its own keeps it, and gets our metrics in it.
        self._is_ours, self._run = wandb.run is None, wandb.run
        if self._run is None:
            folder, quiet = folder.absolute(), wandb.Settings(console="off", quiet=True)
            key = hashlib.sha256(f"{socket.gethostname()}{folder}{(folder / '.lock').stat().st_mtime_ns}".encode())
            options: dict[str, Any] = dict(id=key.hexdigest()[:16], resume="allow", name=folder.name, dir=str(folder))
            try:
                self._run = wandb.init(project=project, config=dict(config), settings=quiet, **options)
            except wandb.Error as error:
                advice = "Run `wandb login`, or set WANDB_MODE=offline."
                raise RunError(f"Weights & Biases cannot start. {describe(error)} {advice}") from None
        # W&B's own step may only rise, and another process's evaluation belongs to an earlier update.
        for section in ("train", "eval", "online"):
            self._run.define_metric(f"{section}/*", step_metric="train_iter")

    def log(self, record: Mapping[str, Any]) -> None:
        assert self._run is not None
        self._run.log({name: value for name, value in record.items() if value is not None})

    def close(self) -> None:
        if self._is_ours and self._run is not None:
            self._run.finish()
