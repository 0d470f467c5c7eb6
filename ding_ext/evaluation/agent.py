"""A policy together with its scaling, which acts on raw observations."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ding_ext.data.scaling import Scaler
from ding_ext.data.tree import Tree
from ding_ext.policy.acting import Actor
from ding_ext.settings import Settings


class Agent:
    def __init__(self, policy: Any, scaler: Scaler, settings: Settings) -> None:
        self._policy, self._actor, self._scaler, self._settings = policy, Actor(policy), scaler, settings

    def predict(self, obs: Any, *, reward: Any = None, target_return: float | None = None) -> np.ndarray:
        """Greedy actions in the environment's units, for a batch of raw observations.

        Decision Transformer acts on a history. A call without `reward` starts an episode for each row, aiming at
        `target_return` or else `policy.rtg_target`. A call with the rewards of the last actions continues them.
        """
        return self._scaler.to_env(self._actor(*self._seen(obs, reward), target_return)).numpy()

    def _act(self, obs: Any, reward: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Greedy actions and their log probabilities, which continuous ones do not have."""
        actions = self.predict(obs, reward=reward)
        return actions, None if actions.dtype.kind == "f" else np.zeros(len(actions), np.float32)

    def _explore(self, obs: Any, reward: Any, noise: float | None) -> tuple[np.ndarray, np.ndarray]:
        bounded = self._settings.scale_actions is not False
        actions, log_prob = self._actor.explore(*self._seen(obs, reward), noise, bounded)
        return self._scaler.to_env(actions).numpy(), (log_prob - self._scaler.log_volume).numpy()

    def _seen(self, obs: Any, reward: Any) -> tuple[Tree, torch.Tensor | None]:
        earned = None
        if reward is not None:
            earned = torch.tensor(np.array(reward), dtype=torch.float32).reshape(-1)
            earned = earned * self._settings.reward_scale + self._settings.reward_shift
        return self._scaler.observations(self._scaler.raw_observations(obs)), earned
