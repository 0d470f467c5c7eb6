"""The environment steps that a learner has taken in: where they come from, and how many there are."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ding_ext.distributed.learners import Learners
from ding_ext.errors import RunError, warn
from ding_ext.online.buffer import ReplayBuffer
from ding_ext.online.collectors import from_wire, to_wire
from ding_ext.online.store import Store
from ding_ext.online.supply import Supply


class Experience:
    """Only the first learner has a store and a supply. It shares each step, so that all replay buffers are equal."""

    def __init__(self, buffer: ReplayBuffer, folder: Path) -> None:
        self._buffer = buffer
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


def _shared(records: Any, learners: Learners) -> np.ndarray:
    """The first learner's records, on all learners."""
    if learners.count == 1:
        return records
    return from_wire(learners.from_rank(0, None if learners.rank else to_wire(records)))
