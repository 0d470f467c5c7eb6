"""What a policy is for: the reward to maximise, and the limits to keep."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ding_ext.errors import DataError

#: A log with limits has this (rows, limits) column: their values at each step, in the log's units.
LIMITED = "limited"


@dataclass(frozen=True)
class Limit:
    """The column's mean a step is to stay at or under `most`."""

    name: str
    most: float
    #: The reward that training takes off for each unit above `most`, and adds for each unit below.
    price: float = 0.0


@dataclass(frozen=True)
class Objective:
    #: The column of rewards or costs.
    name: str = "reward"
    #: Whether rewards are costs with their sign turned.
    cost: bool = False
    #: False for a log with no rewards, whose batches have zeros.
    rewarded: bool = True
    #: The policy learns from `reward * scale + shift`.
    scale: float = 1.0
    shift: float = 0.0
    #: Whether each episode is one step, so that a value is shifted as one reward is.
    bandit: bool = False
    #: (below, low, high, above), if the log has outliers. Training takes a reward under `below` as `low`, and one
    #: over `above` as `high`.
    outliers: tuple[float, ...] = ()
    limits: tuple[Limit, ...] = ()
    #: Whether rewards were moved to other rows than the file had them in, as with `lagged`. Further columns were not.
    moved: bool = False

    @property
    def bounds(self) -> dict[str, float]:
        """The limits as a user gives them."""
        return {each.name: each.most for each in self.limits}

    @property
    def is_priced(self) -> bool:
        return any(each.price for each in self.limits)

    def learned(self, rewards: np.ndarray, limited: np.ndarray | None) -> np.ndarray:
        """Without outliers, and less the price of the `limited` columns; but not yet scaled."""
        rewards = self.without_outliers(rewards)
        if not self.is_priced:
            return rewards
        if limited is None or limited.shape[-1] != len(self.limits):
            raise DataError(f"The policy pays a price for {', '.join(self.bounds)}, and this data has no such limits.")
        most, prices = np.array([(each.most, each.price) for each in self.limits], np.float32).T
        return rewards - ((limited - most) * prices).sum(-1).reshape(rewards.shape)

    def without_outliers(self, rewards: np.ndarray) -> np.ndarray:
        if not self.outliers:
            return rewards
        below, low, high, above = self.outliers
        return np.where((rewards < below) | (rewards > above), rewards.clip(low, high), rewards)

    def logged_value(self, value: Any, gamma: float) -> Any:
        """A value that the policy has learned, in the log's unit."""
        steps = 1 if self.bandit or not self.shift else 1 / (1 - gamma)
        return (value - self.shift * steps) / self.scale
