"""The environment steps that a learner has taken in, and batches that are part log and part those steps."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ding_ext.algorithms.batches import PULL, treetensor
from ding_ext.data.order import derived_seed
from ding_ext.data.sources.base import Source
from ding_ext.data.sources.mix import interleave
from ding_ext.data.table import rows_in
from ding_ext.distributed.learners import Learners
from ding_ext.errors import DataError, RunError, SettingError, warn
from ding_ext.online.buffer import ReplayBuffer
from ding_ext.online.collectors import Collectors, from_wire, to_wire
from ding_ext.online.player import OwnPlay
from ding_ext.online.store import Store
from ding_ext.protocols import Config
from ding_ext.settings import batch_size_of, discount_of, seed_of, settings_of
from ding_ext.training.batches import BatchBuilder
from ding_ext.upload import send, send_all

Supply = OwnPlay | Collectors


class Experience:
    """Only the first learner has a store and a supply. It shares each step, so that all replay buffers are equal."""

    def __init__(self, cfg: Config, folder: Path, usual_pull: float) -> None:
        self._settings = settings = settings_of(cfg)
        self._pull = usual_pull if settings.online_pull is None else settings.online_pull
        self._build = BatchBuilder(cfg)
        self._seed = seed_of(cfg)
        size = batch_size_of(cfg)
        self._online_rows = round(size * settings.online_share)
        self.logged_rows = size - self._online_rows
        if not self._online_rows or (not self.logged_rows and settings.online_share < 1):
            raise SettingError(f"offline.online_share leaves a source less than one of {size} rows.")
        self._buffer = ReplayBuffer(settings.online_buffer, settings.online_steps, self._build.wanted, discount_of(cfg))
        self._folder = folder
        self.steps = 0
        self.episodes = 0
        #: The return so far of each unfinished episode.
        self.returns: dict[int, float] = {}

    def reload(self, store: Store | None, learners: Learners) -> None:
        """Fill the buffer with the stored steps that the run had learned from."""
        stored = learners.from_rank(0, store and store.count)
        if stored < self.steps:
            has = f"The run has learned from {self.steps:,} steps, and {self._folder} has"
            if not stored:
                raise RunError(f"{has} none of them.")
            warn(f"{has} {stored:,}. It plays the rest.")
            self.steps = stored
        place = 0
        while place < self.steps:
            records = _shared(store and store.take(self.steps - place), learners)
            if len(lacking := records[max(self._buffer.added - place, 0) :]):
                self._buffer.add(lacking)
            place += len(records)

    def extend(self, total: int, supply: Supply | None, learners: Learners, log: Callable[[dict], None]) -> None:
        """Take steps until there are `total`, and log each episode that they finish."""
        while self.steps < total:
            records = _shared(supply and supply.take(total - self.steps, total), learners)
            self._buffer.add(records)
            fields = (records[name].tolist() for name in ("episode", "timestep", "reward", "terminated", "truncated"))
            for episode, timestep, reward, *ends in zip(*fields, strict=True):
                self.steps += 1
                earned = self.returns.pop(episode, 0.0) + reward
                if any(ends):
                    self.episodes += 1
                    log({"env_steps": self.steps, "episode_return": earned, "episode_length": timestep + 1})
                else:
                    self.returns[episode] = earned

    def batch(self, log: Source, update: int) -> Any:
        """The log's rows come first. Its further columns are dropped, but for `weight`, which is 1 for online rows."""
        rank, device = log.learner.rank, log.learner.device
        seed = derived_seed(self._seed, rank) if rank else self._seed
        online = self._buffer.draw(self._online_rows, seed, update)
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
        faded = min(self._buffer.added / self._settings.online_fade, 1)
        batch[PULL] = send(torch.full((rows_in(batch),), 1 + faded * (self._pull - 1)), device)
        return treetensor(batch)


def _shared(records: Any, learners: Learners) -> np.ndarray:
    """The first learner's records, on all learners."""
    if learners.count == 1:
        return records
    return from_wire(learners.from_rank(0, None if learners.rank else to_wire(records)))
