"""A policy together with its scaling, which acts on raw observations."""

from __future__ import annotations

import io
import pickle
from typing import Any

import cloudpickle
import numpy as np
import torch
from ding.model.wrapper.model_wrappers import IModelWrapper
from numpy.typing import ArrayLike

from ding_ext.algorithms.acting import actor_of
from ding_ext.algorithms.base import Algorithm
from ding_ext.data.dataset.scaling import Scaler
from ding_ext.data.tree import Tree
from ding_ext.settings import Settings


class Agent:
    def __init__(self, algorithm: Algorithm, scaler: Scaler, settings: Settings) -> None:
        self._algorithm, self._actor, self._scaler, self._settings = algorithm, actor_of(algorithm), scaler, settings

    def __getstate__(self) -> bytes:
        file = io.BytesIO()
        _Pickler(file).dump(vars(self))
        return file.getvalue()

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def predict(self, obs: Tree, *, reward: ArrayLike | None = None, target_return: float | None = None) -> np.ndarray:
        """Return greedy actions in the environment's units, for a batch of raw observations.

        Decision Transformer acts on a history. A call without `reward` starts an episode for each row, aiming at
        `target_return` or else `policy.rtg_target`. A call with the rewards of the last actions continues them.
        """
        return self._scaler.to_env(self._actor(*self._seen(obs, reward), target_return)).numpy()

    def _act(self, obs: Any, reward: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Return greedy actions and their log probabilities, which continuous ones do not have."""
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


class _Pickler(cloudpickle.Pickler):
    """DI-engine's model wrappers hand every lookup to their model, and so recurse for ever before they have one."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, IModelWrapper):
            return object.__new__, (type(value),), vars(value), None, None, _set_attributes
        return super().reducer_override(value)


def _set_attributes(wrapper: IModelWrapper, attributes: dict[str, Any]) -> None:
    vars(wrapper).update(attributes)
