"""Batches that are part log and part replay buffer."""

from __future__ import annotations

from typing import Any

import torch

from ding_ext.algorithms.batches import PULL, treetensor
from ding_ext.data.order import derived_seed
from ding_ext.data.table import rows_in
from ding_ext.errors import DataError, SettingError
from ding_ext.feeds.base import Feed
from ding_ext.feeds.mix import in_turn
from ding_ext.online.buffer import ReplayBuffer
from ding_ext.protocols import Config
from ding_ext.settings import batch_size_of, discount_of, seed_of, settings_of
from ding_ext.training.batches import BatchBuilder
from ding_ext.upload import send


class OnlineBatches:
    def __init__(self, cfg: Config) -> None:
        self._settings, self._build, self._seed = settings_of(cfg), BatchBuilder(cfg), seed_of(cfg)
        size, settings = batch_size_of(cfg), self._settings
        self._own = round(size * settings.online_share)
        #: The rows that are left for the log.
        self.logged = size - self._own
        if not self._own or (not self.logged and settings.online_share < 1):
            raise SettingError(f"offline.online_share leaves a source less than one of {size} rows.")
        self.buffer = ReplayBuffer(settings.online_buffer, settings.online_steps, self._build.wanted, discount_of(cfg))

    def next(self, feed: Feed, update: int, rank: int) -> Any:
        """The log's rows come first. Its further columns are left out, but for `weight`, which is 1 for the others."""
        device, settings = feed._device(), self._settings
        parts = [own := self.buffer.draw(self._own, derived_seed(self._seed, rank) if rank else self._seed, update)]
        if self.logged:
            parts.insert(0, logged := feed.rows())
            feed.count()
            if not isinstance(logged, dict) or (lacking := [name for name in own if name not in logged]):
                raise DataError(
                    f"To go online the log needs a column {lacking[0] if isinstance(logged, dict) else 'obs'}."
                )
            if "weight" in logged:
                own["weight"] = torch.ones(self._own, *logged["weight"].shape[1:])
        batch = self._build(in_turn(parts, list(own), 1, device), feed.processor)
        assert isinstance(batch, dict)
        faded = min(self.buffer.added / settings.online_fade, 1)
        batch[PULL] = send(torch.full((rows_in(batch),), 1 + faded * (settings.online_pull - 1)), device)
        return treetensor(batch)
