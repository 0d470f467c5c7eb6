"""Batches that are part log and part replay buffer."""

from typing import Any

import torch

from ding_ext.algorithms.batches import PULL, treetensor
from ding_ext.data.order import derived_seed
from ding_ext.data.sources.base import Source
from ding_ext.data.sources.mix import interleave
from ding_ext.data.table import rows_in
from ding_ext.errors import DataError, SettingError
from ding_ext.online.buffer import ReplayBuffer
from ding_ext.protocols import Config
from ding_ext.settings import batch_size_of, discount_of, seed_of, settings_of
from ding_ext.training.batches import BatchBuilder
from ding_ext.upload import send, send_all


class OnlineBatches:
    def __init__(self, cfg: Config) -> None:
        self._settings = settings = settings_of(cfg)
        self._build = BatchBuilder(cfg)
        self._seed = seed_of(cfg)
        size = batch_size_of(cfg)
        self._online_rows = round(size * settings.online_share)
        self.logged_rows = size - self._online_rows
        if not self._online_rows or (not self.logged_rows and settings.online_share < 1):
            raise SettingError(f"offline.online_share leaves a source less than one of {size} rows.")
        self.buffer = ReplayBuffer(settings.online_buffer, settings.online_steps, self._build.wanted, discount_of(cfg))

    def next(self, log: Source, update: int) -> Any:
        """The log's rows come first. Its further columns are dropped, but for `weight`, which is 1 for online rows."""
        rank, device = log.learner.rank, log.learner.device
        seed = derived_seed(self._seed, rank) if rank else self._seed
        online = self.buffer.draw(self._online_rows, seed, update)
        parts = []
        if self.logged_rows:
            logged = log.read()
            log.advance()
            if lacking := [name for name in online if not isinstance(logged, dict) or name not in logged]:
                raise DataError(f"To go online the log needs a column {lacking[0]}.")
            if "weight" in logged:
                online["weight"] = torch.ones(self._online_rows, *logged["weight"].shape[1:])
            parts.append(logged)
        parts.append(send_all(online, device))
        batch = self._build(interleave(parts, list(online)), log.scaling.processor)
        faded = min(self.buffer.added / self._settings.online_fade, 1)
        batch[PULL] = send(torch.full((rows_in(batch),), 1 + faded * (self._settings.online_pull - 1)), device)
        return treetensor(batch)
