"""A policy together with its scaling, which acts on raw observations."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ding_ext.data.scaling import Scaler
from ding_ext.policy.acting import Actor
from ding_ext.settings import Settings


class Agent:
    def __init__(self, policy: Any, scaler: Scaler, settings: Settings) -> None:
        self._actor, self._scaler, self._settings = Actor(policy), scaler, settings

    def predict(self, obs: Any, *, reward: Any = None, target_return: float | None = None) -> np.ndarray:
        """Greedy actions in the environment's units, for a batch of raw observations.

        Decision Transformer acts on a history. A call without `reward` starts an episode for each row, aiming at
        `target_return` or else `policy.rtg_target`. A call with the rewards of the last actions continues them.
        """
        earned = None
        if reward is not None:
            earned = torch.tensor(np.array(reward), dtype=torch.float32).reshape(-1)
            earned = earned * self._settings.reward_scale + self._settings.reward_shift
        seen = self._scaler.observations(self._scaler.raw_observations(obs))
        return self._scaler.to_env(self._actor(seen, earned, target_return)).numpy()
